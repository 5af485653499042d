import type { Backend, OpTime, Program } from "../graph/backend.ts";
import { type Feed, FeedLayout } from "../graph/feed.ts";
import { Graph, rowsOf, tensor } from "../graph/graph.ts";
import { encodeSampleRecords, SAMPLE_WORDS, type SampleRecord } from "../graph/sampling.ts";
import type { SegmentInput, Step, StepShape } from "../graph/step.ts";
import { type DeviceBuffer, MAX_DECODE_ROWS, type Phase, type Tensor } from "../graph/tensor.ts";
import type { Draft, Drafter, DraftPass, Segment } from "../model/drafters/drafter.ts";
import { backbone, head } from "../model/model.ts";
import { EngineError } from "../util/errors.ts";
import type { DeviceModel } from "./device-model.ts";
import type { Overlay } from "./image-rows.ts";
import { GREEDY, type SampleInput } from "./sampler.ts";
import { CATCH_UP_ROWS } from "./speculative/backlog.ts";

const MAX_PROGRAMS = 64;
/** Far more than the steps, indices and sample records of the widest pass take. */
const FEED_BYTES = 2 ** 20;
const NOT_FINITE =
  "The model gave a logit that is not finite. Check the weights with `mlxfast verify-transform`.";

/** One submit. The times are `performance.now`'s. */
export interface ProgramRun {
  readonly name: string;
  readonly began: number;
  readonly ended: number;
  /** Only with `onProfile`. */
  readonly ops?: readonly OpTime[];
}

/** What to bring back for each predicted row, beyond its token. */
export interface Readout {
  /** How many of the best tokens. The default is 1. */
  readonly topK?: number;
  /** The whole row of logits. */
  readonly logits?: boolean;
  /** Samples greedy rows with the sample op too, so that one program serves any mix of sequences. */
  readonly sampled?: boolean;
  /** Marks a row whose logits are not finite, where the whole pass would otherwise fail. */
  readonly marksFaults?: boolean;
  /** Runs each pass one launch at a time and reports how long its ops took. */
  readonly onProfile?: (times: OpTime[]) => void;
  readonly onProgram?: (run: ProgramRun) => void;
  /** Reports what the drafter's output head read and gave. */
  readonly onDraft?: (trace: { hidden: Float32Array; logits: Float32Array }[]) => void;
}

export interface Prediction {
  /** The sampled token, or for a greedy sequence the argmax, the lowest id on a tie. */
  readonly token: number;
  /** Of the raw logits. */
  readonly top: readonly { readonly token: number; readonly logit: number }[];
  readonly logits?: Float32Array;
  /** The token that the row read, in a pass that made its own drafts. */
  readonly input?: number;
  /** Only with `marksFaults`. The rest of the prediction then means nothing. */
  readonly fault?: EngineError;
}

/** Which rows of a pass go through the output head. */
export type Predicted = "none" | "last" | "all";

/** When the drafter takes a pass's rows in. `later` leaves them in the backlog. */
export type Observed = "never" | "now" | "later";

export interface Forward extends DraftPass {
  readonly phase: Phase;
  readonly predicted: Predicted;
  readonly observed: Observed;
  /** One for each predicted row, unless all are greedy. */
  readonly samples?: readonly SampleRecord[];
  readonly overlay?: Overlay;
}

/** All that a program depends on. */
interface ProgramKey extends StepShape {
  readonly predicted: Predicted;
  readonly observed: Observed;
  readonly sampled: boolean;
  readonly k: number;
  readonly streams: number;
  readonly depth: number;
  readonly traced: boolean;
  readonly overlaid: boolean;
}

interface Recorded {
  readonly program: Program;
  readonly feed: FeedLayout<Forward>;
  /** A row of `answer` is k (token, logit) pairs, then the sampled pair if sampled, then the input if drafted. */
  readonly result?: { readonly logits: Tensor; readonly answer: Tensor };
  readonly trace?: Draft["trace"];
  readonly features?: Tensor;
  readonly drafts?: Tensor;
}

interface Resampling {
  readonly program: Program;
  readonly feed: FeedLayout<SampleInput>;
  readonly logits: Tensor;
  readonly sampledToken: Tensor;
}

function rowsIn(segments: readonly SegmentInput[]): number {
  return segments.reduce((sum, { tokens }) => sum + tokens.length, 0);
}

/** What the drafter's own programs are told. The target does not run. */
function drafterPass(segment: Segment): Forward {
  return { phase: "decode", predicted: "none", observed: "now", segments: [segment], drafted: [segment] };
}

/**
 * Runs passes, recording a program for each shape the first time that it is needed. A whole step, drafts
 * included, is one copy to the device, one submit and one read.
 */
export class Programs {
  /** How many programs are kept. */
  capacity = MAX_PROGRAMS;
  /** Least recently used first. */
  private readonly recorded = new Map<string, Recorded>();
  private readonly feedBuffer: DeviceBuffer;
  private last: Recorded | undefined;
  private resampling: Resampling | undefined;

  constructor(
    private readonly backend: Backend,
    private readonly model: DeviceModel,
  ) {
    this.feedBuffer = backend.allocate(FEED_BYTES);
  }

  /** The program for a pass, recorded if it has to be. */
  prepare(pass: Forward, readout: Readout): { plan: ProgramKey; recorded: Recorded } {
    const { phase, segments, predicted, drafted } = pass;
    const plan: ProgramKey = {
      phase,
      rowCount: this.backend.bucket(rowsIn(segments), phase),
      segmentCount: 2 ** Math.ceil(Math.log2(segments.length)),
      predicted,
      observed: pass.observed,
      sampled: pass.samples !== undefined,
      k: predicted === "none" ? 0 : (readout.topK ?? 1),
      streams: drafted.length,
      depth: (drafted[0]?.tokens.length ?? 1) - 1,
      traced: readout.onDraft !== undefined,
      overlaid: pass.overlay !== undefined,
    };
    return { plan, recorded: this.programFor(Object.values(plan).join(), () => this.record(plan)) };
  }

  run(pass: Forward, readout: Readout): Prediction[] {
    const { segments, predicted, overlay } = pass;
    const { plan, recorded } = this.prepare(pass, readout);
    const { program, result, trace, features } = recorded;
    this.last = recorded;
    if (features && overlay) program.write(features, overlay.features);
    this.launch(plan.depth > 0 ? "draft and verify" : plan.phase, recorded, pass, readout);

    const read = (x: Tensor, rows: number): Float32Array => program.read(x, new Float32Array(rows * x.width));
    if (trace)
      readout.onDraft?.(
        trace.map(({ hidden, logits, rows }) => ({ hidden: read(hidden, rows), logits: read(logits, rows) })),
      );
    if (!result) return [];
    const count = predicted === "all" ? rowsIn(segments) : 1;
    const logits = readout.logits ? read(result.logits, count) : undefined;
    const [answers, vocab] = [read(result.answer, count), result.logits.width];
    const predictions = Array.from({ length: count }, (_, row) => ({
      ...predictionOf(answers.subarray(row * result.answer.width), plan),
      logits: logits?.subarray(row * vocab, (row + 1) * vocab),
    }));
    const fault = !readout.marksFaults && faultIn(predictions);
    if (fault) throw fault;
    return predictions;
  }

  /** One predicted row of the last pass, so long as no other program has run. */
  logits(row: number): Float32Array {
    const { program, result } = this.last as Required<Recorded>;
    return program.read(result.logits, new Float32Array(result.logits.width), row);
  }

  /** Samples from logits that the host gives. */
  resample(scores: Float32Array, input: SampleInput): number {
    this.resampling ??= this.recordResampling(scores.length);
    const { program, feed, logits, sampledToken } = this.resampling;
    this.backend.write({ buffer: this.feedBuffer, offset: 0 }, feed.encode(input));
    program.write(logits, scores);
    program.run();
    return program.read(sampledToken, new Int32Array(1))[0];
  }

  /** The program in which the drafter runs alone, for one sequence. */
  prepareDraft(depth: number): Recorded {
    return this.programFor(`draft ${depth}`, () => {
      const [g, feed] = [new Graph(), new FeedLayout<Forward>(this.feedBuffer)];
      const drafts = g.output((this.model.drafter as Drafter).propose(g, feed, 1, depth).tokens);
      return { program: this.backend.compile(g), feed, drafts };
    });
  }

  /** The drafter's guesses at all but the first of a segment's tokens. */
  draft(segment: Segment, readout: Readout): number[] {
    const depth = segment.tokens.length - 1;
    const recorded = this.prepareDraft(depth);
    this.launch("draft", recorded, drafterPass(segment), readout);
    return [...recorded.program.read(recorded.drafts as Tensor, new Int32Array(depth))];
  }

  prepareCatchUp(rows: number): Recorded {
    return this.programFor(`catch up ${rows}`, () => {
      const [g, feed] = [new Graph(), new FeedLayout<Forward>(this.feedBuffer)];
      this.model.backlog?.catchUp(g, feed, rows);
      return { program: this.backend.compile(g), feed };
    });
  }

  /** Has the drafter take in a segment's rows from the backlog. */
  catchUp(segment: Segment, readout: Readout): void {
    const rows = CATCH_UP_ROWS.find((rows) => rows >= segment.tokens.length) as number;
    this.launch("drafter catches up", this.prepareCatchUp(rows), drafterPass(segment), readout);
  }

  /** Drops every program, because a buffer that they refer to is going away. */
  forget(): void {
    for (const { program } of this.recorded.values()) program[Symbol.dispose]();
    this.recorded.clear();
    this.resampling?.program[Symbol.dispose]();
    this.resampling = undefined;
  }

  private launch(
    name: string,
    { program, feed }: Recorded,
    pass: Forward,
    { onProfile, onProgram }: Readout,
  ): void {
    this.backend.write({ buffer: this.feedBuffer, offset: 0 }, feed.encode(pass));
    const began = performance.now();
    const ops = onProfile && program.profile();
    if (ops) onProfile(ops);
    else program.run();
    onProgram?.({ name, began, ended: performance.now(), ops });
  }

  private programFor(key: string, record: () => Recorded): Recorded {
    const entry = this.recorded.get(key) ?? record();
    this.recorded.delete(key);
    this.recorded.set(key, entry);
    if (this.recorded.size > this.capacity) {
      const [[oldestKey, oldest]] = this.recorded;
      oldest.program[Symbol.dispose]();
      this.recorded.delete(oldestKey);
    }
    return entry;
  }

  private record(plan: ProgramKey): Recorded {
    const { weights, drafter, backlog } = this.model;
    const g = new Graph();
    const feed = new FeedLayout<Forward>(this.feedBuffer);
    const step = feed.step(plan, ({ segments }) => segments);

    const draft = plan.depth > 0 ? drafter?.propose(g, feed, plan.streams, plan.depth) : undefined;
    if (draft) {
      const indices = feed.integers(plan.streams, ({ segments, drafted }) =>
        drafted.map((segment) => rowsIn(segments.slice(0, segments.indexOf(segment)))),
      );
      g.copyRows(
        rowsOf(draft.tokens),
        { place: step.tokens, stride: 1, column: 1, indices },
        plan.streams,
        plan.depth,
      );
    }
    const trace = plan.traced ? draft?.trace : undefined;
    for (const { hidden, logits } of trace ?? []) g.outputs.push(hidden, logits);

    const features = plan.overlaid ? g.input(plan.rowCount, this.model.geometry.hidden) : undefined;
    const replaced = features && {
      ...rowsOf(features),
      indices: feed.integers(plan.rowCount, ({ overlay }) =>
        Array.from({ length: plan.rowCount }, (_, row) => overlay?.rows[row] ?? -1),
      ),
    };
    const stream = backbone(g, weights, this.model, step, replaced);
    if (plan.observed === "now")
      drafter?.observe(
        g,
        feed,
        step,
        drafter.reads.map((index) => stream[index]),
      );
    if (plan.observed === "later") backlog?.keep(g, feed, stream);
    const result =
      plan.predicted === "none" ? undefined : this.recordHead(g, feed, plan, step, stream[stream.length - 1]);
    return { program: this.backend.compile(g), feed, result, trace, features };
  }

  private recordResampling(vocab: number): Resampling {
    const [g, feed] = [new Graph(), new FeedLayout<SampleInput>(this.feedBuffer)];
    const logits = g.input(1, vocab);
    const records = feed.integers(SAMPLE_WORDS, ({ record }) => encodeSampleRecords([record]));
    const tokens = feed.integers(MAX_DECODE_ROWS, ({ tokens }) => tokens);
    const sampledToken = g.output(g.sample(logits, { records, tokens, counts: this.model.counts }));
    return { program: this.backend.compile(g), feed, logits, sampledToken };
  }

  private recordHead(
    g: Graph,
    feed: Feed<Forward>,
    plan: ProgramKey,
    step: Step,
    h: Tensor,
  ): Recorded["result"] {
    const { weights, counts } = this.model;
    const logits =
      plan.predicted === "all"
        ? head(g, h, weights, plan.phase)
        : head(
            g,
            g.gather(
              h,
              feed.integers(1, ({ segments }) => [rowsIn(segments) - 1]),
              1,
            ),
            weights,
            "decode",
          );
    const parts = [g.topK(logits, plan.k)];
    if (plan.sampled) {
      const records = feed.integers(logits.rows * SAMPLE_WORDS, ({ samples }) =>
        encodeSampleRecords(Array.from({ length: logits.rows }, (_, row) => samples?.[row] ?? GREEDY)),
      );
      parts.push(g.sample(logits, { records, tokens: step.tokens, counts }));
    }
    if (plan.depth > 0) {
      const inputs = tensor(logits.rows, 1);
      g.copyRows({ place: step.tokens, stride: 1, column: 0 }, rowsOf(inputs), logits.rows, 1);
      parts.push(inputs);
    }
    return { logits: g.output(logits), answer: g.output(parts.length > 1 ? g.concat(parts) : parts[0]) };
  }
}

export function faultIn(predictions: readonly Prediction[]): EngineError | undefined {
  return predictions.find(({ fault }) => fault)?.fault;
}

function predictionOf(answer: Float32Array, { k, sampled, depth }: ProgramKey): Prediction {
  const ids = new Int32Array(answer.buffer, answer.byteOffset);
  const top = Array.from({ length: k }, (_, rank) => ({ token: ids[2 * rank], logit: answer[2 * rank + 1] }));
  return {
    token: ids[sampled ? 2 * k : 0],
    top,
    input: depth > 0 ? ids[2 * k + (sampled ? 2 : 0)] : undefined,
    fault: top.every(({ logit }) => Number.isFinite(logit))
      ? undefined
      : new EngineError("device_failure", NOT_FINITE),
  };
}
