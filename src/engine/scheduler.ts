import { MAX_TOP_K } from "../graph/ops.ts";
import { MAX_DECODE_ROWS } from "../graph/tensor.ts";
import { LOOKUP_DEPTH } from "../model/drafters/lookup.ts";
import type { ImageEncoder } from "../model/vision/image.ts";
import { EngineError, PromptTooLong, refuseRequest } from "../util/errors.ts";
import { isOutOfMemory, type Match, PrefixCache } from "./cache/prefix-cache.ts";
import { addFork, NEAR, sharedLength, stopsOf } from "./cache/prefixes.ts";
import type { Engine, Shape } from "./engine.ts";
import { checkImages } from "./image-rows.ts";
import { faultIn } from "./passes.ts";
import { PrefillBudget, powerOfTwoIn } from "./prefill-budget.ts";
import type { EngineLoop, EngineRequest, Load, LogitsProcessor } from "./request.ts";
import { isGreedy } from "./sampler.ts";
import { BatchDrafts } from "./speculative/batch-drafts.ts";
import { round } from "./speculative/round.ts";
import { Task } from "./task.ts";

export interface SchedulerOptions {
  /** The most tokens in a job. The model and the engine's KV budget may allow fewer. */
  readonly context: number;
  /** Jobs that may wait, beyond one for each of the engine's slots. */
  readonly maxQueue: number;
  /** For the prefix cache's snapshots. Their KV stays in the engine's pool. */
  readonly cacheBytes: number;
  /** The drafter's. With 0 it is not used. */
  readonly depth: "auto" | number;
  /** Prompt lookup, which guesses no more tokens than the engine's `maxTentative`. */
  readonly lookup: boolean;
  /** Called when the first image has to be read. */
  readonly images?: () => ImageEncoder;
  /** Milliseconds. */
  readonly now?: () => number;
}

/** Of this many chunks, one goes to the oldest prompt, and the rest to whichever is nearest to being of use. */
const OLDEST_EVERY = 4;
/** Room for programs beyond the usual ones: those for images, forced tokens and odd chunks. */
const OTHER_PROGRAMS = 32;
/** Generated tokens are read again in passes of any size up to this, and then in powers of two. */
const ANY_SIZE_ROWS = 8;
const NO_MATCH: Match = { length: 0, diverges: 0, entries: [] };
const SAMPLED = { sampled: true };

/** Runs many jobs on one engine, all of whose slots it takes. Each step is a chunk of one prompt, or one round. */
export class Scheduler implements EngineLoop {
  readonly context: number;
  private readonly slots: number;
  private readonly drafted: boolean;
  private readonly cache: PrefixCache;
  private readonly drafts: BatchDrafts;
  private readonly pace: PrefillBudget;
  private readonly now: () => number;
  /** Both oldest first. */
  private readonly queue: Task[] = [];
  private readonly running: Task[] = [];
  private encoder: ImageEncoder | undefined;
  /** Memory ran short, and no job starts until one has ended. */
  private crowded = false;
  /** A guide may be on the stack, so a cancel has to wait for the end of the step. */
  private stepping = false;
  private chunks = 0;

  constructor(
    private readonly engine: Engine,
    private readonly options: SchedulerOptions,
  ) {
    const { depth, lookup, now = () => performance.now() } = options;
    this.context = Math.min(options.context, engine.geometry.maxPositions, engine.kv.maxTokens);
    this.slots = Math.min(engine.slots, MAX_DECODE_ROWS);
    const maxDepth = depth === 0 ? 0 : (engine.drafter?.maxDepth ?? 0);
    this.drafted = maxDepth > 0;
    this.cache = new PrefixCache(engine, this.drafted, options.cacheBytes);
    this.drafts = new BatchDrafts({
      depth,
      maxDepth,
      lookupDepth: lookup ? Math.min(LOOKUP_DEPTH, engine.maxTentative) : 0,
    });
    this.pace = new PrefillBudget(engine.backend);
    this.now = now;
    engine.keepPrograms(this.usualShapes().length + OTHER_PROGRAMS);
  }

  /** Grows the KV pool to its budget, where it stays, and records the usual programs. It runs no pass. */
  warmUp(): void {
    this.engine.kv.fill();
    this.engine.prepare(this.usualShapes());
  }

  submit(job: EngineRequest, guide: LogitsProcessor): () => void {
    this.check(job);
    const waiting = this.queue.length + this.running.length - this.slots;
    if (waiting >= this.options.maxQueue) {
      throw new EngineError(
        "busy",
        `All ${this.slots} streams are in use and ${waiting} requests are waiting. Try again shortly.`,
      );
    }
    const task = new Task(
      this.engine,
      job,
      guide,
      Math.min(job.prompt.length + job.maxTokens, this.context),
      this.now,
    );
    this.queue.push(task);
    return () => {
      task.outcome ??= "cancelled";
      if (!this.stepping) this.sweepAfter(() => {});
    };
  }

  step(): boolean {
    if (this.queue.length + this.running.length === 0) return false;
    this.sweepAfter(() => {
      this.admit();
      const decoders = this.running.filter((task) => !task.outcome && task.unread === 0);
      const reader = decoders.length > 0 && this.pace.decodingIsDue ? undefined : this.nextReader();
      if (!reader) this.decode(decoders);
      else if (reader.sequence.length < reader.text.promptLength) this.prefill(reader, decoders.length > 0);
      else this.reread(reader, decoders.length > 0);
    });
    return true;
  }

  load(): Load {
    return {
      running: this.running.length,
      queued: this.queue.length,
      slots: this.slots,
      cacheEntries: this.cache.size,
      cacheBytes: this.cache.bytes,
      kvTokens: this.engine.kv.usedTokens,
      deviceBytes: this.engine.backend.memory().allocated,
    };
  }

  private check({
    prompt,
    images = [],
    branchPoints = [],
    maxTokens,
    sampling,
    logprobs = 0,
  }: EngineRequest): void {
    if (prompt.length >= this.context) throw new PromptTooLong(prompt.length, this.context);
    this.engine.checkTokens(prompt);
    checkImages(images, prompt.length);
    if (images.length > 0 && !this.options.images)
      refuseRequest("This model cannot read images. Send text only.");
    if (sampling) isGreedy(sampling);
    if (!(maxTokens >= 1) || Math.floor(maxTokens) !== maxTokens)
      refuseRequest(`A reply needs room for 1 or more tokens, not ${maxTokens}.`);
    if (!Number.isInteger(logprobs) || logprobs < 0 || logprobs > MAX_TOP_K)
      refuseRequest(`Ask for 0 to ${MAX_TOP_K} likeliest tokens, not ${logprobs}.`);
    if (!branchPoints.every(Number.isInteger)) refuseRequest("A branch point is a whole number of tokens.");
  }

  /** Starts waiting jobs in order, while there are slots and KV for their prompts. */
  private admit(): void {
    const { queue, running } = this;
    for (let i = 0; i < queue.length && running.length < this.slots && !this.crowded; i++) {
      const task = queue[i];
      if (task.outcome || this.isAwaiting(task)) continue;
      try {
        const match = this.cache.match(task.text, task.length - 1);
        if (this.findLeader(task, match)) continue;
        if (this.start(task, match) || (running.length === 0 && this.start(task, NO_MATCH))) {
          running.push(...queue.splice(i--, 1));
          task.begin(task.sequence.length);
        } else if (running.length > 0) this.crowded = true;
        else task.fail(this.noRoom(task));
      } catch (error) {
        task.fail(error);
      }
    }
  }

  private isAwaiting({ awaits }: Task): boolean {
    return (
      awaits !== undefined &&
      this.running.includes(awaits.leader) &&
      awaits.leader.stops.includes(awaits.stop)
    );
  }

  /** Jobs that arrive together with one system prompt read it once: the others wait for its snapshot. */
  private findLeader(task: Task, match: Match): boolean {
    task.awaits = undefined;
    if (this.cache.capacity === 0) return false;
    for (const leader of this.running) {
      const most = Math.min(task.text.promptLength, leader.text.promptLength) - 1;
      if (leader.outcome || leader.sequence.length >= most) continue;
      const shared = Math.min(sharedLength(task.text, leader.text), most);
      if (shared <= leader.sequence.length || shared < match.length + 2 * NEAR) continue;
      task.awaits = { leader, stop: addFork(leader.stops, shared) };
      return true;
    }
    return false;
  }

  private start(task: Task, match: Match): boolean {
    const { text, job } = task;
    using onFailure = new DisposableStack();
    const sequence = onFailure.use(
      this.engine.open({
        drafted: this.drafted,
        sampling: job.sampling && !isGreedy(job.sampling) ? job.sampling : undefined,
        images: job.images?.map((image) => ({
          ...image,
          features: () => {
            this.encoder ??= (this.options.images as () => ImageEncoder)();
            return this.encoder.encode(image);
          },
        })),
      }),
    );
    if (!this.cache.restore(text, match, sequence)) return false;
    sequence.sampler?.recall(text.tokens, match.length, text.promptLength);
    task.sequence = sequence;
    task.stops = this.cache.capacity > 0 ? stopsOf(text, match.length, match.diverges) : [];
    onFailure.move();
    return true;
  }

  private nextReader(): Task | undefined {
    const readers = this.running.filter((task) => !task.outcome && task.unread > 0);
    if (readers.length < 2 || ++this.chunks % OLDEST_EVERY === 0) return readers[0];
    const distance = (task: Task): number => {
      const awaited = this.queue.find((other) => other.awaits?.leader === task && this.isAwaiting(other));
      return awaited?.awaits ? awaited.awaits.stop.length - task.sequence.length : task.unread;
    };
    return readers.reduce((nearest, task) => (distance(task) < distance(nearest) ? task : nearest));
  }

  /** One pass over a prompt, which ends at the next snapshot at the latest. */
  private prefill(task: Task, othersDecode: boolean): void {
    const { engine, pace } = this;
    const { sequence, text, stops } = task;
    const from = sequence.length;
    const wanted = Math.min((stops[0]?.length ?? text.promptLength) - from, task.mostRows);
    const tokens = text.tokens.slice(from, from + pace.chunk(from, wanted, othersDecode));
    try {
      const began = this.now();
      const first =
        from + tokens.length === task.length ? engine.prefill(sequence, tokens, SAMPLED) : undefined;
      if (!first) engine.read(sequence, tokens, "prefill");
      pace.afterChunk(tokens.length, this.now() - began, othersDecode);
      if (sequence.length === stops[0]?.length) this.cache.save(text, sequence, stops.shift()?.fork);
      if (!first) return;
      task.follow([first.token], 0, 0);
      task.redraw();
    } catch (error) {
      this.recover([task], error, tokens.length);
    }
  }

  /** One pass over tokens that were forced, or lost to pre-emption. Decoding them gives the same bits again. */
  private reread(task: Task, othersDecode: boolean): void {
    const { sequence, text } = task;
    const most = this.pace.chunk(0, Math.min(task.unread, task.mostRows, MAX_DECODE_ROWS), othersDecode);
    const rows = most > ANY_SIZE_ROWS ? powerOfTwoIn(most) : most;
    try {
      if (!this.makeRoom(task)) return;
      const began = this.now();
      this.engine.read(sequence, text.tokens.slice(sequence.length, sequence.length + rows), "decode");
      this.pace.afterChunk(0, this.now() - began, othersDecode);
    } catch (error) {
      this.recover([task], error, rows);
    }
  }

  private decode(ready: readonly Task[]): void {
    const { drafts, cache } = this;
    let tasks = ready;
    let rows = 1;
    try {
      tasks = ready.filter((task) => this.running.includes(task) && this.makeRoom(task));
      if (tasks.length === 0) return;
      const guesses = drafts.next(
        tasks,
        (depth) =>
          tasks.some(({ left }) => left > 1) &&
          tasks.every((task) => depth < task.mostRows && cache.reserve(task.sequence, task.length + depth)),
      );
      rows += typeof guesses[0] === "number" ? guesses[0] : guesses[0].length;
      const turns = tasks.map(({ sequence, text: { tokens }, left }, i) => ({
        stream: { sequence, anchor: tokens[tokens.length - 1] },
        draft: guesses[i],
        limit: left,
      }));
      const began = this.now();
      const rounds = round(this.engine, turns, { sampled: tasks.length > 1, marksFaults: true });
      const milliseconds = this.now() - began;
      drafts.learn(rounds, milliseconds);
      this.pace.afterPass(milliseconds);
      for (const [i, { tokens, predictions }] of rounds.entries()) {
        const fault = faultIn(predictions);
        if (fault) tasks[i].fail(fault);
        else tasks[i].follow(tokens, i * rows, drafts.wasFiller(i) ? 0 : rows - 1);
      }
      for (const task of tasks) task.redraw();
    } catch (error) {
      this.recover(tasks, error, rows);
    }
  }

  /** Takes KV from the cache, and then from the youngest jobs. False if this job had to give way itself. */
  private makeRoom(task: Task): boolean {
    while (!this.cache.reserve(task.sequence, task.length)) {
      if (this.running.length === 1) {
        task.fail(this.noRoom(task));
        return false;
      }
      const youngest = this.running[this.running.length - 1];
      this.preempt(youngest);
      if (youngest === task) return false;
    }
    return true;
  }

  /** The job keeps its text, and reads it again when there is room. */
  private preempt(task: Task): void {
    task.sequence[Symbol.dispose]();
    this.queue.unshift(...this.running.splice(this.running.indexOf(task), 1));
    this.crowded = true;
  }

  /**
   * Running out of memory changes no sequence. The next step tries again with memory from the cache, with fewer
   * streams, or with fewer than the `rows` that each had.
   */
  private recover(tasks: readonly Task[], error: unknown, rows: number): void {
    const affected = tasks.filter((task) => this.running.includes(task));
    if (isOutOfMemory(error)) {
      if (this.cache.shrink()) return;
      if (affected.length > 1) {
        this.preempt(affected[affected.length - 1]);
        return;
      }
      for (const task of affected) task.mostRows = Math.floor(rows / 2);
      if (rows > 1) return;
    }
    for (const task of affected) task.fail(error);
  }

  private noRoom({ length }: Task): EngineError {
    return new EngineError(
      "out_of_memory",
      `The device has no memory for a context of ${length} tokens. Close other programs or use a shorter context.`,
    );
  }

  /** Does some work, and then ends every job that is over, those that a guide cancels meanwhile included. */
  private sweepAfter(work: () => void): void {
    const isOver = ({ outcome }: Task): boolean => outcome !== undefined;
    this.stepping = true;
    try {
      work();
      for (;;) {
        const task = this.running.find(isOver) ?? this.queue.find(isOver);
        if (!task) return;
        this.finish(task);
      }
    } finally {
      this.stepping = false;
    }
  }

  private finish(task: Task): void {
    const list = this.running.includes(task) ? this.running : this.queue;
    list.splice(list.indexOf(task), 1);
    this.crowded = false;
    if (list === this.running) {
      using sequence = task.sequence;
      try {
        if (!(task.outcome instanceof Error)) this.cache.save(task.text, sequence);
      } catch (error) {
        task.fail(error);
      }
    }
    task.end();
  }

  /** The largest first, so that all share its working memory. */
  private usualShapes(): Shape[] {
    const { drafts, drafted: followed } = this;
    const shapes = this.pace.sizes().flatMap((rows): Shape[] => [
      { phase: "prefill", streams: 1, rows, followed, predicted: "last", sampled: true },
      { phase: "prefill", streams: 1, rows, followed, predicted: "none" },
    ]);
    for (let streams = this.slots; streams > 0; streams--) {
      const windows = drafts.depths(streams).map((depth) => ({ rows: depth + 1, drafted: depth > 0 }));
      if (drafts.lookupDepth(streams) > 0)
        windows.push({ rows: drafts.lookupDepth(streams) + 1, drafted: false });
      for (const window of windows.reverse())
        for (const sampled of streams > 1 ? [true] : [true, false])
          shapes.push({ phase: "decode", predicted: "all", streams, followed, sampled, ...window });
    }
    return shapes;
  }
}
