import type { Backend, Program } from "../graph/backend.ts";
import { type Feed, FeedLayout } from "../graph/feed.ts";
import { Graph, rowsOf, tensor } from "../graph/graph.ts";
import type { Rows } from "../graph/ops.ts";
import { maskWords, recordPerRow, SAMPLED, type SampleRecord } from "../graph/sampling.ts";
import { rowsIn, type Step, type StepShape } from "../graph/step.ts";
import type { DeviceBuffer, Phase, Tensor } from "../graph/tensor.ts";
import type { DraftBatch, Drafter, DraftShape, DraftTrace } from "../model/drafters/drafter.ts";
import { backbone, head } from "../model/model.ts";
import type { DeviceModel } from "./device-model.ts";
import type { Overlay } from "./image-rows.ts";
import type { AnswerShape } from "./prediction.ts";
import { DraftFeed, type VerifiedBatch } from "./speculative/draft-feed.ts";

/** Far more than the steps, indices and sample records of the widest forward take. */
const FEED_BYTES = 2 ** 20;

/** Which rows of a forward go through the output head. */
export type Predicted = "none" | "last" | "all";

/** When the drafter takes a forward's rows in. `later` leaves them in the backlog. */
export type Observed = "never" | "now" | "later";

export interface Forward extends VerifiedBatch {
  readonly phase: Phase;
  readonly predicted: Predicted;
  readonly observed: Observed;
  /** One for each predicted row, unless all are greedy. */
  readonly samples?: readonly SampleRecord[];
  /** The tokens to report in place of those that are sampled. */
  readonly targets?: readonly number[];
  readonly overlay?: readonly Overlay[];
  /** Whether the forward before this one queued its drafts. */
  readonly queued?: boolean;
}

/** All that a program depends on. `streams` is the most drafted ones that its buckets have room for. */
export interface ProgramKey extends StepShape, DraftShape, AnswerShape {
  readonly predicted: Predicted;
  readonly observed: Observed;
  /** Whether it leaves the next draft's feed. */
  readonly refills: boolean;
  readonly overlaid: boolean;
  readonly scored: boolean;
}

export interface Recorded<Input = Forward> {
  readonly program: Program;
  readonly feed: FeedLayout<Input>;
  readonly result?: { readonly logits: Tensor; readonly answer: Tensor };
  readonly trace?: DraftTrace;
  readonly features?: Tensor;
}

/** A slot whose held logits are to be sampled again. */
export interface Redraw {
  readonly slot: number;
  readonly record: SampleRecord;
  readonly mask: Int32Array;
}

export interface Resampling extends Recorded<readonly Redraw[]> {
  readonly masks: Tensor;
  readonly sampled: Tensor;
}

/** Records the ops of each kind of program, and has the back end compile them. */
export class Recorder {
  readonly drafts: DraftFeed;
  private readonly feedBuffer: DeviceBuffer;

  constructor(
    private readonly backend: Backend,
    private readonly model: DeviceModel,
  ) {
    this.feedBuffer = backend.allocate(FEED_BYTES);
    this.drafts = new DraftFeed(backend);
  }

  forward(plan: ProgramKey, draftFeed?: FeedLayout<DraftBatch>): Recorded {
    const { weights, drafter, backlog } = this.model;
    const g = new Graph();
    const feed = new FeedLayout<Forward>(this.feedBuffer);
    const step = feed.step(plan, ({ segments }) => segments);

    if (plan.depth > 0) this.drafts.take(g, feed, step, plan);

    const features = plan.overlaid ? g.input(plan.rowCount, this.model.config.hidden) : undefined;
    const replaced = features && {
      ...rowsOf(features),
      indices: feed.integers(plan.rowCount, ({ overlay = [] }) => {
        const rows = new Int32Array(plan.rowCount).fill(-1);
        for (const { row, features } of overlay)
          for (let i = row; i < row + features.length / this.model.config.hidden; i++) rows[i] = i;
        return rows;
      }),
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
      plan.predicted === "none"
        ? undefined
        : this.head(g, feed, plan, step, stream[stream.length - 1], draftFeed);
    return { program: this.backend.compile(g), feed, result, features };
  }

  /** A lone stream's may run between a forward and the reading of its result, so it has its working memory apart. */
  draft({ streams, depth, sampled }: DraftShape, traced: boolean): Recorded<DraftBatch> {
    const { counts, biases } = this.model;
    const block = { streams, depth, sampled, tokens: this.drafts.tokens, counts, biases };
    const [g, feed] = [new Graph(), this.drafts.layout(block)];
    const trace = (this.model.drafter as Drafter).propose(g, feed, block);
    if (traced) g.outputs.push(...trace.flatMap(({ hidden, logits }) => [hidden, logits]));
    return { program: this.backend.compile(g, { apart: this.backend.queues && streams === 1 }), feed, trace };
  }

  catchUp(rows: number): Recorded<DraftBatch> {
    const [g, feed] = [new Graph(), new FeedLayout<DraftBatch>(this.feedBuffer)];
    this.model.backlog?.catchUp(g, feed, rows);
    return { program: this.backend.compile(g), feed };
  }

  resampling(rows: number): Resampling {
    const { config, counts, biases, held } = this.model;
    const [g, feed] = [new Graph(), new FeedLayout<readonly Redraw[]>(this.feedBuffer)];
    const slots = feed.integers(rows, (redraws) => redraws.map(({ slot }) => slot));
    const [logits, masks] = [tensor(rows, config.vocab), g.input(rows, maskWords(config.vocab))];
    const from = { place: { buffer: held, offset: 0 }, stride: config.vocab, column: 0, indices: slots };
    g.copyRows(from, rowsOf(logits), rows, config.vocab);
    const records = recordPerRow(feed, rows, (redraws, row) => redraws[row]?.record);
    // No record has drafts, so nothing reads `tokens`.
    const sampled = g.output(g.sample(logits, { records, tokens: slots, counts, biases, masks }));
    return { program: this.backend.compile(g), feed, masks, sampled };
  }

  /** The last row of each segment. The rows that pad the result repeat the first of the forward. */
  private lastRows(g: Graph, feed: Feed<Forward>, h: Tensor, segmentCount: number): Tensor {
    const count = this.backend.bucket(segmentCount, "decode");
    const indices = feed.integers(count, ({ segments }) =>
      segments.map((_, i) => rowsIn(segments.slice(0, i + 1)) - 1),
    );
    return g.gather(h, indices, count);
  }

  private head(
    g: Graph,
    feed: Feed<Forward>,
    plan: ProgramKey,
    step: Step,
    h: Tensor,
    draftFeed?: FeedLayout<DraftBatch>,
  ): Recorded["result"] {
    const { weights, counts, biases } = this.model;
    const logits =
      plan.predicted === "all"
        ? head(g, h, weights, plan.phase)
        : head(g, this.lastRows(g, feed, h, plan.segmentCount), weights, "decode");
    const parts: Tensor[] = [];
    if (plan.sampled) {
      const records = recordPerRow(feed, logits.rows, ({ samples }, row) => samples?.[row]);
      parts.push(g.sample(logits, { records, tokens: step.tokens, counts, biases }));
    }
    if (plan.k > 0) parts.push(g.topK(logits, plan.k));
    if (plan.scored) replaceWithTargets(g, feed, logits, parts[0]);
    if (plan.refills && draftFeed) this.drafts.refill(g, feed, step, parts[0], plan.depth, draftFeed);
    const columns = parts.map(rowsOf);
    if (plan.depth > 0) columns.push({ place: step.tokens, stride: 1, column: 0 });
    const answer = columns.length > 1 ? g.sideBySide(columns, logits.rows) : parts[0];
    return { logits: g.output(logits), answer: g.output(answer) };
  }
}

/** Puts each row's target, and its logit, in the place of the token that was sampled. */
function replaceWithTargets(g: Graph, feed: Feed<Forward>, logits: Tensor, sampled: Tensor): void {
  const { rows, width } = logits;
  const tokens = feed.integers(rows, ({ targets = [] }) => targets);
  const indices = feed.integers(rows, ({ targets = [] }) => targets.map((token, row) => row * width + token));
  const to = (column: number): Rows => ({ ...rowsOf(sampled), column });
  g.copyRows({ place: tokens, stride: 1, column: 0 }, to(SAMPLED.token), rows, 1);
  g.copyRows({ place: logits, stride: 1, column: 0, indices }, to(SAMPLED.logit), rows, 1);
}
