import { EngineError, isOutOfMemory } from "../util/errors.ts";
import type { Batch, BatchResult, Runner } from "./batch.ts";
import type { PrefillBudget } from "./prefill-budget.ts";
import type { RequestState } from "./request-state.ts";
import { type Proposer, widthOf } from "./speculative/proposer.ts";

/** Of this many chunks, one goes to the oldest prompt, and the rest to whichever is nearest to being of use. */
const OLDEST_EVERY = 4;

/** Continuous batching with chunked prefill, as bookkeeping over two queues. The runner does all the work. */
export class Scheduler {
  /** Both oldest first. */
  readonly waiting: RequestState[] = [];
  readonly running: RequestState[] = [];
  /** Memory ran short, and no request starts until one has ended. */
  private crowded = false;
  /** Whether the last batch was scheduled while some request was ready to decode. */
  private othersDecode = false;
  private chunks = 0;

  constructor(
    private readonly runner: Runner,
    private readonly budget: PrefillBudget,
    private readonly proposer: Proposer,
  ) {}

  /** A prefill chunk or a decode step for all, whichever's turn it is. */
  schedule(): Batch | undefined {
    this.admit();
    const live = this.running.filter(({ outcome, unchecked }) => !outcome && !unchecked);
    const decoding = live.filter(({ uncomputed }) => uncomputed === 0);
    const prefilling = live.filter(({ uncomputed }) => uncomputed > 0);
    this.othersDecode = decoding.length > 0;
    if (prefilling.length === 0 || (this.othersDecode && this.budget.decodingIsDue))
      return this.decodeBatch(decoding);
    const restoring = prefilling.find(({ restore }) => restore);
    if (!restoring) return this.chunkOf(this.nextToPrefill(prefilling), prefilling);
    return { kind: "restore", requests: [restoring], rows: 0, ...this.budget.restoreTime(this.othersDecode) };
  }

  /** Learns from a batch that ran. */
  commit(batch: Batch, result: BatchResult): void {
    this.budget.record(batch, result, this.othersDecode);
    const { acceptance, ms, missed } = result;
    if (missed) this.requeue(batch.requests[0]);
    if (!acceptance) return;
    for (const [i, sources] of this.proposer.learn(acceptance, ms).entries())
      batch.requests[i].countDrafts(sources);
  }

  /** After running out of memory, the next step tries with a smaller cache, fewer requests or fewer rows. */
  recover({ kind, requests, rows }: Batch, error: unknown): void {
    if (isOutOfMemory(error)) {
      if (this.runner.shrink()) return;
      if (requests.length > 1) {
        if (kind === "decode") this.preempt(requests[requests.length - 1]);
        else for (const request of requests) request.prefillsAlone = true;
        return;
      }
      requests[0].maxRows = Math.floor(rows / 2);
      if (rows > 1) return;
    }
    for (const request of requests) request.fail(error);
  }

  /** Ends every request that is over, also those that a processor cancels meanwhile. */
  retire(): void {
    for (;;) {
      const request = [...this.running, ...this.waiting].find(({ outcome }) => outcome);
      if (!request) return;
      const queue = this.running.includes(request) ? this.running : this.waiting;
      queue.splice(queue.indexOf(request), 1);
      if (queue === this.running) this.runner.close(request);
      this.crowded = false;
      request.end();
    }
  }

  /** Starts waiting requests in order, while there are slots and KV for their prompts. */
  private admit(): void {
    const { runner, running, waiting } = this;
    for (let i = 0; i < waiting.length && running.length < runner.slots && !this.crowded; i++) {
      const request = waiting[i];
      if (request.outcome || request.awaiting) continue;
      const cached = (): number => runner.cachedLength(request);
      if (runner.caches && running.some((leader) => request.waitFor(leader, cached))) continue;
      if (request.attempt(() => runner.open(request, running.length === 0))) {
        running.push(...waiting.splice(i--, 1));
        request.begin();
      } else if (running.length > 0) this.crowded = !request.outcome;
      else request.fail(noRoom(request));
    }
  }

  private nextToPrefill(requests: readonly RequestState[]): RequestState {
    if (requests.length < 2 || ++this.chunks % OLDEST_EVERY === 0) return requests[0];
    const distance = (request: RequestState): number => {
      const point = this.waiting.find(({ awaiting }) => awaiting?.leader === request)?.awaiting?.point;
      return point ? point.length - request.sequence.length : request.uncomputed;
    };
    return requests.reduce((nearest, request) => (distance(request) < distance(nearest) ? request : nearest));
  }

  /** The next chunk of a request, after its images, with those of as many `others` as the budget lets join it. */
  private chunkOf(request: RequestState, others: readonly RequestState[]): Batch | undefined {
    const { budget, othersDecode } = this;
    const from = request.sequence.length;
    if (from >= request.history.promptLength) {
      const rows = budget.recomputeRows(Math.min(request.uncomputed, request.maxRows), othersDecode);
      return this.makeRoom(request) ? { kind: "recompute", requests: [request], rows } : undefined;
    }
    const sharing = request.canShare ? others.filter((other) => other !== request && other.canShare) : [];
    const candidates = [request, ...sharing];
    const wants = candidates.map(({ wanted }) => wanted);
    const shares = budget.share(wants, othersDecode);
    if (request.needsImage(from + shares[0])) {
      // The memory plan has room to encode one image at a time.
      const encoding = this.running.find(({ images }) => images.isEncoding) ?? request;
      return { kind: "encode", requests: [encoding], rows: 0, budget: budget.imageWork(othersDecode) };
    }
    const requests = candidates.filter((_, i) => shares[i] > 0);
    const lengths = shares.filter((length) => length > 0);
    return { kind: "prefill", requests, lengths, rows: lengths.reduce((a, b) => a + b) };
  }

  private decodeBatch(ready: readonly RequestState[]): Batch | undefined {
    const requests = ready.filter((request) => this.running.includes(request) && this.makeRoom(request));
    if (requests.length === 0) return undefined;
    const fits = (depth: number): boolean =>
      requests.some(({ left }) => left > 1) &&
      requests.every(
        (request) => depth < request.maxRows && this.runner.reserve(request, request.length + depth),
      );
    const drafts = this.proposer.propose(requests, (depth) => (fits(depth) ? depth : 0));
    const ahead = requests.length === 1 && this.proposer.draftsAhead(fits);
    return { kind: "decode", requests, rows: 1 + widthOf(drafts[0]), drafts, ahead };
  }

  /** Takes KV from the cache, and then from the youngest requests. False if this one had to give way itself. */
  private makeRoom(request: RequestState): boolean {
    while (!this.runner.reserve(request, request.length)) {
      const youngest = this.running[this.running.length - 1];
      if (this.running.length === 1) request.fail(noRoom(request));
      else this.preempt(youngest);
      if (youngest === request) return false;
    }
    return true;
  }

  /** The request keeps its tokens, and recomputes them when there is room. */
  private preempt(request: RequestState): void {
    this.requeue(request);
    this.crowded = true;
  }

  private requeue(request: RequestState): void {
    this.runner.close(request);
    this.waiting.unshift(...this.running.splice(this.running.indexOf(request), 1));
    this.crowded = false;
  }
}

function noRoom({ length }: RequestState): EngineError {
  return new EngineError(
    "out_of_memory",
    `The device has no memory for a context of ${length} tokens. Close other programs or use a shorter context.`,
  );
}
