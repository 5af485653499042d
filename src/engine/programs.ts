import type { Backend, Program } from "../graph/backend.ts";
import { SAMPLED } from "../graph/sampling.ts";
import { rowsIn } from "../graph/step.ts";
import { MAX_DECODE_ROWS, MAX_VERIFY_ROWS, type Tensor } from "../graph/tensor.ts";
import type { DraftBatch, DraftShape, Segment } from "../model/drafters/drafter.ts";
import { MAX_SHARED_PROMPTS } from "./batch.ts";
import type { DeviceModel } from "./device-model.ts";
import {
  Answers,
  type Candidate,
  faultIn,
  type Pending,
  type Prediction,
  type Readout,
} from "./prediction.ts";
import { type Forward, type ProgramKey, type Recorded, Recorder, type Redraw } from "./recorder.ts";
import { CATCH_UP_ROWS } from "./speculative/backlog.ts";

const MAX_PROGRAMS = 64;
/** The most rows that one program samples again. Each takes two rows of logits from the working memory. */
const MAX_REDRAWS = 16;

type Drafting = Pick<Forward, keyof DraftBatch | "queued">;

/**
 * Runs forwards, recording a program for each shape the first time that it is needed. A step queues the
 * drafter's program and the target's, and then has one read.
 */
export class Programs {
  /** How many programs are kept. */
  capacity = MAX_PROGRAMS;
  /** Least recently used first. This is no `LRUCache`, whose size is fixed, since `capacity` can be raised. */
  private readonly recorded = new Map<string, Pick<Recorded, "program">>();
  private readonly recorder: Recorder;
  private last: Recorded | undefined;

  constructor(
    private readonly backend: Backend,
    private readonly model: DeviceModel,
  ) {
    this.recorder = new Recorder(backend, model);
  }

  /** The program for a forward, recorded if it has to be. */
  prepare(
    forward: Forward,
    readout: Readout,
  ): { plan: ProgramKey; recorded: Recorded; draft?: Recorded<DraftBatch> } {
    const { phase, segments, predicted, drafted } = forward;
    const rowCount = this.backend.bucket(rowsIn(segments), phase);
    const segmentCount = this.segmentBucket(forward);
    const depth = (drafted[0]?.tokens.length ?? 1) - 1;
    const plan: ProgramKey = {
      phase,
      rowCount,
      segmentCount,
      predicted,
      observed: forward.observed,
      sampled: forward.samples !== undefined,
      k: predicted === "none" ? 0 : (readout.topK ?? (forward.samples ? 0 : 1)),
      streams: depth > 0 ? Math.min(segmentCount, Math.floor(rowCount / (1 + depth))) : 0,
      depth,
      refills: this.backend.queues && segments.length === 1 && drafted.length === 1,
      overlaid: Boolean(forward.overlay?.length),
      scored: forward.targets !== undefined,
    };
    const draft = depth > 0 ? this.prepareDraft({ ...plan, streams: drafted.length }, readout) : undefined;
    const recorded = this.programFor(Object.values(plan).join(), () => {
      this.prepareWidest(forward, readout);
      return this.recorder.forward(plan, draft?.feed);
    });
    return { plan, recorded, draft };
  }

  submit(forward: Forward, readout: Readout): Pending<Prediction[]> {
    const { segments, predicted, overlay } = forward;
    const { plan, recorded, draft } = this.prepare(forward, readout);
    const { program, feed, result, features } = recorded;
    this.last = recorded;
    if (draft) this.launchDraft(draft, forward, readout);
    for (const part of overlay ?? []) program.write(features as Tensor, part.features, part.row);
    feed.write(this.backend, forward);
    this.launch(draft ? "verify" : plan.phase, program, readout);
    if (draft && forward.ahead) this.launch("next draft", draft.program, readout);

    return () => {
      if (!result) {
        program.wait();
        return [];
      }
      const count = predicted === "all" ? rowsIn(segments) : segments.length;
      const logits = readout.logits ? rowsFrom(program, result.logits, count) : undefined;
      const answers = new Answers(rowsFrom(program, result.answer, count), result.answer.width);
      const vocab = result.logits.width;
      const predictions = Array.from({ length: count }, (_, row) =>
        answers.prediction(
          row,
          plan,
          forward.samples?.[row],
          logits?.subarray(row * vocab, (row + 1) * vocab),
        ),
      );
      const fault = !readout.marksFaults && faultIn(predictions);
      if (fault) throw fault;
      return predictions;
    };
  }

  /** One predicted row of the last forward, so long as no other program has run. */
  logits(row: number): Float32Array {
    const { program, result } = this.last as Required<Recorded>;
    return program.read(result.logits, new Float32Array(result.logits.width), row);
  }

  /** Sets one such row aside on the device, for `resample`. */
  hold(row: number, slot: number): void {
    const { program, result } = this.last as Required<Recorded>;
    program.keep(result.logits, row, { buffer: this.model.held, offset: 4 * slot * result.logits.width });
  }

  resample(redraws: readonly Redraw[]): Candidate[] {
    const batch = redraws.slice(0, MAX_REDRAWS);
    if (batch.length === 0) return [];
    const rows = 2 ** Math.ceil(Math.log2(batch.length));
    const { program, feed, masks, sampled } = this.programFor(`resample ${rows}`, () =>
      this.recorder.resampling(rows),
    );
    const words = new Int32Array(rows * masks.width);
    for (const [row, { mask }] of batch.entries())
      words.set(mask.subarray(0, masks.width), row * masks.width);
    feed.write(this.backend, batch);
    program.write(masks, words);
    program.submit();
    const answers = new Answers(rowsFrom(program, sampled, batch.length), sampled.width);
    const drawn = batch.flatMap((_, row) => answers.candidates(row, SAMPLED.token, 1));
    return [...drawn, ...this.resample(redraws.slice(MAX_REDRAWS))];
  }

  /** The drafter's guesses at all but the first token of a lone segment. */
  draft(forward: Drafting, readout: Readout): number[] {
    const { length } = forward.drafted[0].tokens;
    const shape = { streams: 1, depth: length - 1, sampled: forward.draws?.[0] !== undefined };
    this.launchDraft(this.prepareDraft(shape, readout), forward, readout);
    return [...this.backend.read(this.recorder.drafts.tokens, new Int32Array(length))].slice(1);
  }

  prepareCatchUp(rows: number): Recorded<DraftBatch> {
    return this.programFor(`catch up ${rows}`, () => this.recorder.catchUp(rows));
  }

  /** Has the drafter take in a segment's rows from the backlog. */
  catchUp(segment: Segment, readout: Readout): void {
    const rows = CATCH_UP_ROWS.find((rows) => rows >= segment.tokens.length) as number;
    const { program, feed } = this.prepareCatchUp(rows);
    feed.write(this.backend, { segments: [segment], drafted: [] });
    this.launch("drafter catches up", program, readout);
  }

  /** Drops every program, because a buffer that they refer to is going away. */
  forget(): void {
    for (const { program } of this.recorded.values()) program[Symbol.dispose]();
    this.recorded.clear();
  }

  private segmentBucket({ phase, segments: { length } }: Forward): number {
    if (phase === "prefill" && length > 1) return Math.min(this.model.slots, MAX_SHARED_PROMPTS);
    return 2 ** Math.ceil(Math.log2(length));
  }

  /** Wide batches share the working memory of the widest. If they came in rising order, each would keep its own. */
  private prepareWidest(forward: Forward, readout: Readout): void {
    const { segments } = forward;
    const [rows, widest] = [segments.length, Math.min(this.model.slots, MAX_DECODE_ROWS)];
    const bucketOf = (count: number): number => this.backend.bucket(count, "decode");
    if (rows > MAX_VERIFY_ROWS && rows === rowsIn(segments) && bucketOf(rows) < bucketOf(widest))
      this.prepare({ ...forward, segments: new Array(widest).fill(segments[0]) }, readout);
  }

  private prepareDraft(shape: DraftShape, { onDraft }: Readout): Recorded<DraftBatch> {
    const traced = onDraft !== undefined;
    const key = `draft ${shape.streams} ${shape.depth} ${shape.sampled} ${traced}`;
    return this.programFor(key, () => this.recorder.draft(shape, traced));
  }

  private launchDraft(
    { program, feed, trace = [] }: Recorded<DraftBatch>,
    forward: Drafting,
    readout: Readout,
  ): void {
    if (!forward.queued) {
      feed.write(this.backend, forward);
      this.launch("draft", program, readout);
    }
    readout.onDraft?.(
      trace.map(({ hidden, logits, rows }) => ({
        hidden: rowsFrom(program, hidden, rows),
        logits: rowsFrom(program, logits, rows),
      })),
    );
  }

  private launch(name: string, program: Program, { onProfile, onProgram }: Readout): void {
    const began = performance.now();
    const ops = onProfile && program.profile();
    if (ops) onProfile(ops);
    else if (onProgram) program.run();
    else program.submit();
    onProgram?.({ name, began, ended: performance.now(), ops });
  }

  private programFor<R extends Pick<Recorded, "program">>(key: string, record: () => R): R {
    const entry = (this.recorded.get(key) as R | undefined) ?? record();
    this.recorded.delete(key);
    this.recorded.set(key, entry);
    if (this.recorded.size > this.capacity) {
      const [[oldestKey, oldest]] = this.recorded;
      oldest.program[Symbol.dispose]();
      this.recorded.delete(oldestKey);
    }
    return entry;
  }
}

function rowsFrom(program: Program, x: Tensor, rows: number): Float32Array {
  return program.read(x, new Float32Array(rows * x.width));
}
