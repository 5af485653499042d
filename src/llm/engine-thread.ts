import { CLOSED, type Failure, type HostListener, type ReplyHost } from "../chat/host.ts";
import type { Prepared } from "../chat/rules.ts";
import type { Status } from "../chat/types.ts";
import type { Load } from "../engine/request.ts";
import { environment } from "../util/environment.ts";
import type { EngineError } from "../util/errors.ts";
import { type Call, type EngineCalls, type Notice, revive } from "./messages.ts";

/** tools/build.ts gives the executable an entry of the same name. */
const ENTRY = new URL("./engine-worker.ts", import.meta.url);

/** The main thread's side of the engine's. While it has nothing to do, it lets the process end. */
export class EngineThread implements ReplyHost {
  private static early: EngineThread | undefined;
  /** Hears of what went wrong and failed no request. */
  warn: (message: string) => void = () => {};
  private readonly worker: Worker;
  private readonly waiting = new Map<number, PromiseWithResolvers<unknown>>();
  private readonly crash = Promise.withResolvers<EngineError>();
  private listener: HostListener | undefined;
  private calls = 0;
  /** From the last report. The first comes as the model loads. */
  private load: Load | undefined;
  /** When the thread was last heard from, or was last seen to have no work. */
  private heard = 0;
  private ended: Failure | undefined;
  private closing: Promise<void> | undefined;

  constructor(entry: URL = ENTRY) {
    this.worker = new Worker(entry, { env: environment as Record<string, string> });
    this.worker.onmessage = ({ data }) => this.receive(data);
    this.worker.onerror = ({ message }) => this.die(/^\w*error: (.*)$/im.exec(message)?.[1] ?? message);
    this.worker.addEventListener("close", () => this.die("it exited"));
  }

  /** Starts the thread that `take` gives next, so that it imports its modules while the caller imports its own. */
  static startEarly(): void {
    EngineThread.early = new EngineThread();
    EngineThread.early.holdProcess();
  }

  static take(): EngineThread {
    const thread = EngineThread.early ?? new EngineThread();
    EngineThread.early = undefined;
    return thread;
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
    if (!this.isBusy) this.heard = performance.now();
    const [call, answer] = [this.calls++, Promise.withResolvers<unknown>()];
    this.worker.postMessage({ call, method, args } satisfies Call);
    this.waiting.set(call, answer);
    this.holdProcess();
    return (await answer.promise) as Awaited<ReturnType<EngineCalls[Method]>>;
  }

  listen(listener: HostListener): void {
    this.listener = listener;
  }

  start(id: number, prepared: Prepared): Promise<void> {
    return this.call("start", id, prepared);
  }

  cancel(id: number): void {
    // A thread that has ended runs no reply.
    this.call("cancel", id).catch(() => {});
  }

  status(): Status {
    if (this.ended) throw revive(this.ended);
    return { ...(this.load as Load), silentMs: this.isBusy ? performance.now() - this.heard : 0 };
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

  private get isBusy(): boolean {
    return this.waiting.size + (this.load?.running ?? 0) + (this.load?.queued ?? 0) > 0;
  }

  private receive(notice: Notice): void {
    this.heard = performance.now();
    if ("updates" in notice) {
      this.load = notice.load;
      this.listener?.report(notice);
    } else if ("warning" in notice) {
      this.warn(notice.warning);
    } else {
      const answer = this.waiting.get(notice.call);
      this.waiting.delete(notice.call);
      if (notice.error) answer?.reject(revive(notice.error));
      else answer?.resolve(notice.value);
    }
    this.holdProcess();
  }

  private holdProcess(): void {
    if (this.isBusy) this.worker.ref();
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
    this.listener?.fail?.(failure);
  }
}
