import { MAX_LOGPROBS } from "../graph/sampling.ts";
import { LOOKUP_DEPTH } from "../model/drafters/lookup.ts";
import type { ImageEncoder } from "../model/vision/image.ts";
import { EngineError, PromptTooLong, refuseRequest } from "../util/errors.ts";
import type { Batch } from "./batch.ts";
import type { DiskCache } from "./cache/disk/disk-cache.ts";
import type { Engine } from "./engine.ts";
import type { BatchShape } from "./forwards.ts";
import { checkImages } from "./image-rows.ts";
import { PrefillBudget } from "./prefill-budget.ts";
import type { EngineLoop, EngineRequest, Load, LogitsProcessor, RequestHandle } from "./request.ts";
import { RequestState } from "./request-state.ts";
import { ModelRunner } from "./runner.ts";
import { isGreedy } from "./sampler.ts";
import { Scheduler } from "./scheduler.ts";
import { SETTLING_PASS } from "./settler.ts";
import { Proposer } from "./speculative/proposer.ts";

export interface CoreOptions {
  /** The most tokens in a request. The model and the engine's KV budget may allow fewer. */
  readonly context: number;
  /** Requests that may wait, beyond one for each of the engine's slots. */
  readonly maxQueue: number;
  /** For the prefix cache's snapshots. Their KV stays in the engine's pool. */
  readonly cacheBytes: number;
  /** Whether the snapshots are kept in the host's memory, and not the device's. */
  readonly hostSnapshots?: boolean;
  /** The fewest tokens between a prompt's snapshots, on a device where a short chunk costs as much as a longer one. */
  readonly snapshotGap?: number;
  /** The most rows in a prefill chunk, if that is fewer than the back end takes. A power of two. */
  readonly prefillRows?: number;
  /** Where snapshots outlast the process. It needs `cacheBytes`, and the caller closes it. */
  readonly disk?: DiskCache;
  /** The drafter's. With 0 it is not used. */
  readonly depth: "auto" | number;
  /** Prompt lookup, which guesses no more tokens than the engine's `maxTentative`. */
  readonly lookup: boolean;
  readonly images?: ImageEncoder;
  /** Milliseconds. */
  readonly now?: () => number;
}

/** Room for programs beyond the usual ones: those for images, forced tokens and odd chunks. */
const OTHER_PROGRAMS = 32;

/**
 * The engine's loop, which serves many requests at once: schedule, submit, collect, commit. On a device that
 * queues, a step ends after `submit`, so that the caller passes on the last tokens while the device works.
 */
export class EngineCore implements EngineLoop {
  readonly context: number;
  readonly runner: ModelRunner;
  private readonly scheduler: Scheduler;
  private readonly budget: PrefillBudget;
  private readonly now: () => number;
  /** The largest first, so that all share its working memory. */
  private readonly usualShapes: readonly BatchShape[];
  /** A logits processor may be on the stack, so a cancel has to wait for the end of the step. */
  private stepping = false;
  /** Submitted and not yet collected. No request is retired meanwhile, since that may run a program. */
  private inFlight: Batch | undefined;

  constructor(
    private readonly engine: Engine,
    private readonly options: CoreOptions,
  ) {
    const { depth, lookup, snapshotGap = 0, now = () => performance.now() } = options;
    const maxDepth = depth === 0 ? 0 : (engine.drafter?.maxDepth ?? 0);
    const lookupDepth = lookup ? Math.min(LOOKUP_DEPTH, engine.maxTentative) : 0;
    const proposer = new Proposer({ depth, maxDepth, lookupDepth, backend: engine.backend.name });
    const budget = new PrefillBudget(engine.backend, options.prefillRows);
    this.context = Math.min(options.context, engine.config.maxPositions, engine.kv.maxTokens);
    this.now = now;
    this.budget = budget;
    this.runner = new ModelRunner(engine, { ...options, drafted: maxDepth > 0, snapshotGap, now });
    this.scheduler = new Scheduler(this.runner, budget, proposer);
    const settling = engine.backend.settling.chunk > 1 ? [SETTLING_PASS] : [];
    this.usualShapes = [...shapesOf(budget, proposer, this.runner.slots, maxDepth > 0), ...settling];
    const drafting = this.usualShapes.filter(({ drafted }) => drafted);
    engine.keepPrograms(this.usualShapes.length + drafting.length + OTHER_PROGRAMS);
  }

  /** Grows the KV pool to its budget, and records the usual programs. It runs none of them. */
  warmUp(): void {
    this.engine.kv.fill();
    this.engine.prepare(this.usualShapes);
  }

  submit(given: EngineRequest, processor: LogitsProcessor): RequestHandle {
    this.check(given);
    this.runner.lastReply.stop();
    const maxLength = Math.min(given.prompt.length + given.maxTokens, this.context);
    const request = new RequestState(given, processor, maxLength, this.now);
    this.scheduler.waiting.push(request);
    return {
      get counts() {
        return request.counts;
      },
      get prefilled() {
        return Math.min(request.sequence?.length ?? 0, given.prompt.length);
      },
      get outcome() {
        return request.outcome;
      },
      cancel: () => {
        request.outcome ??= "cancelled";
        if (!this.stepping) this.exclusively(() => this.finish());
      },
    };
  }

  step(): boolean {
    const { scheduler, runner } = this;
    if (scheduler.waiting.length + scheduler.running.length === 0) return false;
    this.exclusively(() => {
      // A reply's first token does not wait for the next batch, whose program may have to be recorded.
      const last = this.inFlight;
      if (last) this.finish();
      if (last?.kind === "prefill" && last.requests.some(({ counts }) => counts.generated > 0)) return;
      runner.checker.resolve(scheduler.running);
      const batch = scheduler.schedule();
      if (batch) {
        this.attempt(batch, () => {
          runner.submit(batch);
          this.inFlight = batch;
        });
      }
      if (!this.inFlight || !this.engine.backend.queues) this.finish();
    });
    return true;
  }

  /** Its chunks are as short as those beside a decoding request, since an arrival waits for one. */
  idle(): boolean {
    const { scheduler, runner, budget } = this;
    if (scheduler.waiting.length + scheduler.running.length > 0) return false;
    return runner.lastReply.step((position, wanted) => budget.prefillRows(position, wanted, true));
  }

  load(): Load {
    const { scheduler, runner, engine } = this;
    return {
      running: scheduler.running.length,
      queued: scheduler.waiting.length,
      slots: runner.slots,
      cacheEntries: runner.cache.size,
      cacheBytes: runner.cache.bytes,
      kvTokens: engine.kv.usedTokens,
      deviceBytes: engine.backend.memory().allocated,
    };
  }

  /** Collects the batch in flight, if there is one, and retires the requests that are over. */
  private finish(): void {
    const batch = this.inFlight;
    this.inFlight = undefined;
    if (batch) this.attempt(batch, () => this.scheduler.commit(batch, this.runner.collect()));
    this.scheduler.retire();
  }

  private attempt(batch: Batch, work: () => void): void {
    try {
      work();
    } catch (error) {
      this.scheduler.recover(batch, error);
    }
  }

  private exclusively(work: () => void): void {
    this.stepping = true;
    try {
      work();
    } finally {
      this.stepping = false;
    }
  }

  private check({
    prompt,
    images = [],
    branchPoints = [],
    maxTokens,
    sampling,
    logitBias,
    logprobs = 0,
  }: EngineRequest): void {
    if (prompt.length >= this.context) throw new PromptTooLong(prompt.length, this.context);
    this.engine.checkTokens(prompt);
    if (logitBias?.size) this.engine.checkTokens([...logitBias.keys()]);
    checkImages(images, prompt.length);
    if (images.length > 0 && !this.options.images)
      refuseRequest("This model cannot read images. Send text only.");
    if (sampling) isGreedy(sampling);
    if (!(maxTokens >= 1) || Math.floor(maxTokens) !== maxTokens)
      refuseRequest(`A reply needs room for 1 or more tokens, not ${maxTokens}.`);
    if (!Number.isInteger(logprobs) || logprobs < 0 || logprobs > MAX_LOGPROBS)
      refuseRequest(`Ask for 0 to ${MAX_LOGPROBS} likeliest tokens, not ${logprobs}.`);
    if (!branchPoints.every(Number.isInteger)) refuseRequest("A branch point is a whole number of tokens.");
    const { running, queued, slots } = this.load();
    const waiting = running + queued - slots;
    if (waiting >= this.options.maxQueue) {
      throw new EngineError(
        "busy",
        `All ${slots} streams are in use and ${waiting} requests are waiting. Try again shortly.`,
      );
    }
  }
}

function shapesOf(budget: PrefillBudget, proposer: Proposer, slots: number, followed: boolean): BatchShape[] {
  const prompts = slots > 1 ? [2, 1] : [1];
  const shapes = budget.sizes().flatMap((rows): BatchShape[] => [
    ...prompts.map(
      (streams): BatchShape => ({
        phase: "prefill",
        streams,
        rows,
        followed,
        predicted: "last",
        sampled: true,
      }),
    ),
    { phase: "prefill", streams: 1, rows, followed, predicted: "none" },
  ]);
  for (let streams = slots; streams > 0; streams--) {
    const widths = proposer.depths(streams).map((depth) => ({ rows: depth + 1, drafted: depth > 0 }));
    widths.push(...proposer.widths(streams).map((width) => ({ rows: width + 1, drafted: false })));
    for (const width of widths.sort((a, b) => b.rows - a.rows))
      for (const sampled of streams > 1 ? [true] : [true, false])
        shapes.push({ phase: "decode", predicted: "all", streams, followed, sampled, ...width });
  }
  return shapes;
}
