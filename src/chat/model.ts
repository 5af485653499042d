import { EngineError } from "../util/errors.ts";
import { CLOSED, type Failure, type ReplyHost, type Update } from "./host.ts";
import { EventBatch } from "./output/event-batch.ts";
import type { Prompter } from "./prompt/prompter.ts";
import type { ChatModel, ModelInfo, ModelRequest, Reply, ReplyEvent } from "./types.ts";

/** One reply's events, between the host and the reader. */
class Mailbox {
  generated = 0;
  private readonly batch = new EventBatch();
  private closed = false;
  private failure: Failure | undefined;
  private wake: (() => void) | undefined;

  /** `release` is called once, as soon as no more events are wanted. */
  constructor(private readonly release: (cancel: boolean) => void) {}

  put({ events = [], generated = this.generated, failure }: Partial<Update>): void {
    this.generated = generated;
    for (const event of events) this.batch.add(event);
    this.failure = failure;
    if (failure || events.at(-1)?.type === "finish") this.close(false);
    this.wake?.();
  }

  cancel(): void {
    this.batch.take();
    this.close(true);
    this.wake?.();
  }

  async *read(): AsyncGenerator<readonly ReplyEvent[]> {
    try {
      while (!this.closed || !this.batch.empty) {
        if (this.batch.empty) await this.arrival();
        else yield this.batch.take();
      }
      if (this.failure) throw new EngineError(this.failure.code, this.failure.message);
    } finally {
      this.cancel();
    }
  }

  private arrival(): Promise<void> {
    return new Promise((resolve) => {
      this.wake = resolve;
    });
  }

  private close(cancel: boolean): void {
    if (this.closed) return;
    this.closed = true;
    this.release(cancel);
  }
}

/** The model owns `host`, and disposes of it. */
export function chatModel(prompter: Prompter, host: ReplyHost, info: ModelInfo): ChatModel {
  const open = new Map<number, Mailbox>();
  let replies = 0;

  function fail(failure: Failure): void {
    for (const mailbox of [...open.values()]) mailbox.put({ failure });
  }

  host.listen({
    update(updates) {
      for (const update of updates) open.get(update.id)?.put(update);
    },
    fail,
  });

  async function reply(request: ModelRequest, signal?: AbortSignal): Promise<Reply> {
    const prepared = await prompter.prepare(request, signal).catch((error: unknown) => {
      if (!signal?.aborted) throw error;
    });
    const id = replies++;
    const abort = () => mailbox.cancel();
    const mailbox = new Mailbox((cancel) => {
      signal?.removeEventListener("abort", abort);
      if (open.delete(id) && cancel) host.cancel(id);
    });
    if (!prepared || signal?.aborted) {
      abort();
    } else {
      open.set(id, mailbox);
      signal?.addEventListener("abort", abort);
      await host.start(id, prepared).catch((error: unknown) => {
        abort();
        throw error;
      });
    }
    return {
      get generated() {
        return mailbox.generated;
      },
      events: mailbox.read(),
    };
  }

  return {
    info,
    reply,
    countTokens: (request, signal) => prompter.count(request, signal),
    load: () => host.load(),
    async [Symbol.asyncDispose]() {
      fail(CLOSED);
      await host[Symbol.asyncDispose]();
    },
  };
}
