import type { EngineLoop, Load, LogitsProcessor, RequestCounts } from "../engine/request.ts";
import { EngineError, type ErrorCode, messageOf } from "../util/errors.ts";
import { EventBatch } from "./output/event-batch.ts";
import type { Replier } from "./replier.ts";
import type { Prepared } from "./rules.ts";
import type { ReplyEvent } from "./types.ts";

/** An error as plain data. */
export interface Failure {
  readonly code: ErrorCode;
  readonly message: string;
}

/** What one step added to one reply. A reply's last update has a `finish` event or a failure. */
export interface Update {
  readonly id: number;
  readonly events: readonly ReplyEvent[];
  /** The reply's tokens so far. */
  readonly generated: number;
  readonly failure?: Failure;
}

export interface HostListener {
  update(updates: readonly Update[]): void;
  /** Every open reply has failed. */
  fail(failure: Failure): void;
}

/** Runs replies. All that goes in or comes out is plain data, so each call can be a message between threads. */
export interface ReplyHost extends AsyncDisposable {
  /** Sets the one listener, before any `start`. */
  listen(listener: HostListener): void;
  /** Resolves once the job is queued, or rejects with an EngineError. The caller gives each reply a new `id`. */
  start(id: number, prepared: Prepared): Promise<void>;
  /** Safe at any time after `start` is called. The reply gets no more updates. */
  cancel(id: number): void;
  load(): Promise<Load>;
}

export const CLOSED: Failure = { code: "worker_failure", message: "The model was closed in mid-reply." };

const NO_WORK: RequestCounts = {
  cached: 0,
  generated: 0,
  drafted: 0,
  accepted: 0,
  prefillMs: 0,
  decodeMs: 0,
};

export function failureOf(error: unknown): Failure {
  return { code: error instanceof EngineError ? error.code : "worker_failure", message: messageOf(error) };
}

interface OpenReply {
  readonly batch: EventBatch;
  generated: number;
  cancel?: () => void;
  ended?: boolean;
  failure?: Failure;
}

/** Steps `runner` on this thread while it has work. Disposing cancels the replies and leaves the runner open. */
export function runnerHost(runner: EngineLoop, replier: Replier): ReplyHost {
  const open = new Map<number, OpenReply>();
  let listener: HostListener | undefined;
  let next: ReturnType<typeof setImmediate> | undefined;
  let disposed = false;

  function wake(): void {
    if (!disposed) next ??= setImmediate(step);
  }

  function step(): void {
    next = undefined;
    try {
      if (runner.step()) wake();
    } catch (error) {
      flush();
      failAll(failureOf(error));
    }
    flush();
  }

  function flush(): void {
    const updates: Update[] = [];
    for (const [id, { batch, generated, ended, failure }] of open) {
      if (ended) open.delete(id);
      if (failure) updates.push({ id, events: batch.take(), generated, failure });
      else if (!batch.empty) updates.push({ id, events: batch.take(), generated });
    }
    if (updates.length > 0) listener?.update(updates);
  }

  function cancel(id: number): void {
    const reply = open.get(id);
    open.delete(id);
    if (!reply?.cancel || reply.ended) return;
    reply.cancel();
    wake();
  }

  function failAll(failure: Failure): void {
    for (const id of [...open.keys()]) cancel(id);
    listener?.fail(failure);
  }

  async function start(id: number, { job, rules }: Prepared): Promise<void> {
    if (disposed) throw new EngineError("worker_failure", "The model is closed. Load it again.");
    const reply: OpenReply = { batch: new EventBatch(), generated: 0 };
    open.set(id, reply);
    let guide: LogitsProcessor | undefined;
    try {
      guide = await replier.guide(rules, (event) => reply.batch.add(event));
      if (!open.has(id)) return guide.end("cancelled", NO_WORK);
      reply.cancel = runner.submit(job, watched(guide, reply));
      wake();
    } catch (error) {
      open.delete(id);
      guide?.end("cancelled", NO_WORK);
      throw error;
    }
  }

  return {
    listen(given) {
      listener = given;
    },
    start,
    cancel,
    load: async () => runner.load(),
    async [Symbol.asyncDispose]() {
      disposed = true;
      clearImmediate(next);
      failAll(CLOSED);
    },
  };
}

function watched(guide: LogitsProcessor, reply: OpenReply): LogitsProcessor {
  return {
    begin: (cached) => guide.begin(cached),
    allows: (token) => guide.allows(token),
    allowed: () => guide.allowed(),
    take(choice) {
      const verdict = guide.take(choice);
      reply.generated += typeof verdict === "string" ? 1 : verdict.length;
      return verdict;
    },
    end(outcome, counts) {
      reply.ended = true;
      reply.generated = counts.generated;
      if (outcome instanceof Error) reply.failure = failureOf(outcome);
      if (outcome === "cancelled") reply.failure = failureOf("The engine gave up the reply. Send it again.");
      try {
        guide.end(outcome, counts);
      } catch (error) {
        reply.failure ??= failureOf(error);
      }
    },
  };
}
