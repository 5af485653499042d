import type { Failure, HostListener, ReplyHost } from "../chat/host.ts";
import type { Prepared } from "../chat/rules.ts";
import type { Load } from "../engine/request.ts";
import type { EngineError } from "../util/errors.ts";
import { type Call, type EngineCalls, type Notice, revive } from "./messages.ts";

/** tools/build.ts gives the executable an entry of the same name. */
const ENTRY = new URL("./engine-worker.ts", import.meta.url);

const CLOSED: Failure = { code: "worker_failure", message: "The model is closed. Load it again." };

/** The main thread's side of the engine's. While it has nothing to do, it lets the process end. */
export class EngineThread implements ReplyHost {
  private readonly worker: Worker;
  private readonly waiting = new Map<number, PromiseWithResolvers<unknown>>();
  private readonly replies = new Set<number>();
  private readonly crash = Promise.withResolvers<EngineError>();
  private listener: HostListener | undefined;
  private calls = 0;
  private ended: Failure | undefined;
  private closing: Promise<void> | undefined;

  constructor(entry: URL = ENTRY) {
    this.worker = new Worker(entry, { env: process.env as Record<string, string> });
    this.worker.onmessage = ({ data }) => this.receive(data);
    this.worker.onerror = ({ message }) => this.die(/^\w*error: (.*)$/im.exec(message)?.[1] ?? message);
    this.worker.addEventListener("close", () => this.die("it exited"));
  }

  /** Resolves if the thread ends without being told to. */
  get crashed(): Promise<EngineError> {
    return this.crash.promise;
  }

  async call<Method extends keyof EngineCalls>(
    method: Method,
    ...args: Parameters<EngineCalls[Method]>
  ): Promise<Awaited<ReturnType<EngineCalls[Method]>>> {
    if (this.ended) throw revive(this.ended);
    const [call, answer] = [this.calls++, Promise.withResolvers<unknown>()];
    this.worker.postMessage({ call, method, args } satisfies Call);
    this.waiting.set(call, answer);
    this.holdProcess();
    return (await answer.promise) as Awaited<ReturnType<EngineCalls[Method]>>;
  }

  listen(listener: HostListener): void {
    this.listener = listener;
  }

  async start(id: number, prepared: Prepared): Promise<void> {
    this.replies.add(id);
    try {
      await this.call("start", id, prepared);
    } catch (error) {
      this.replies.delete(id);
      this.holdProcess();
      throw error;
    }
  }

  cancel(id: number): void {
    // A thread that has ended runs no reply.
    if (this.replies.delete(id)) this.call("cancel", id).catch(() => {});
  }

  load(): Promise<Load> {
    return this.call("load");
  }

  [Symbol.asyncDispose](): Promise<void> {
    this.closing ??= this.close();
    return this.closing;
  }

  private async close(): Promise<void> {
    if (this.ended) return;
    const freed = this.call("close");
    this.ended = CLOSED;
    try {
      await freed;
    } finally {
      this.end(CLOSED);
    }
  }

  private receive(notice: Notice): void {
    if ("updates" in notice) {
      for (const { id, events, failure } of notice.updates) {
        if (failure || events.at(-1)?.type === "finish") this.replies.delete(id);
      }
      this.listener?.update(notice.updates);
    } else if ("failure" in notice) {
      // A reply that started after the failure has not heard of it, and must not run on unread.
      for (const id of this.replies) this.cancel(id);
      this.listener?.fail(notice.failure);
    } else {
      const answer = this.waiting.get(notice.call);
      this.waiting.delete(notice.call);
      if (notice.error) answer?.reject(revive(notice.error));
      else answer?.resolve(notice.value);
    }
    this.holdProcess();
  }

  private holdProcess(): void {
    if (this.waiting.size + this.replies.size > 0) this.worker.ref();
    else this.worker.unref();
  }

  private die(reason: string): void {
    const message = `The engine's thread stopped: ${reason.replace(/\.$/, "")}. Load the model again.`;
    const failure: Failure = { code: "worker_failure", message };
    if (!this.ended) this.crash.resolve(revive(failure));
    this.end(this.ended ?? failure);
  }

  private end(failure: Failure): void {
    this.ended = failure;
    this.worker.terminate();
    for (const { reject } of this.waiting.values()) reject(revive(failure));
    this.waiting.clear();
    this.replies.clear();
    this.listener?.fail(failure);
  }
}
