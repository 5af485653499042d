import type { Feed } from "../../graph/feed.ts";
import type { Graph } from "../../graph/graph.ts";
import type { SampleOp, SampleRecord } from "../../graph/sampling.ts";
import type { SegmentInput, Step } from "../../graph/step.ts";
import type { Region, Tensor } from "../../graph/tensor.ts";
import type { StateSpec } from "../state.ts";

/** Time, height and width. */
export type Position = readonly [number, number, number];

export interface Segment extends SegmentInput {
  /** How many of the last tokens may be taken back. */
  readonly tentative: number;
  /** For any cache index of a sequence that has images. */
  readonly positionAt?: (index: number) => Position;
}

/** The segment with other rows of its sequence. */
export function moved(segment: Segment, start: number, tokens = segment.tokens): Segment {
  const { positionAt } = segment;
  return { ...segment, start, tokens, positions: positionAt && tokens.map((_, i) => positionAt(start + i)) };
}

/** A forward of the target, as a drafter's program is told about it. */
export interface DraftBatch {
  readonly segments: readonly Segment[];
  /** Those segments that are to be drafted. Each holds its anchor, then a placeholder for each draft. */
  readonly drafted: readonly Segment[];
  /** For each of those that is sampled, how to draw each draft. */
  readonly draws?: readonly (readonly SampleRecord[] | undefined)[];
}

export interface DraftShape {
  readonly streams: number;
  readonly depth: number;
  /** False if every draft is an argmax. */
  readonly sampled: boolean;
}

export interface DraftBlock extends DraftShape, Pick<SampleOp, "counts" | "biases"> {
  /** i32 [streams, 1 + depth]: each anchor, after which its drafts go. The host may not know the anchors. */
  readonly tokens: Region;
}

/** What the output head read and gave, for checking against an oracle: `rows` live rows in each. */
export type DraftTrace = { readonly hidden: Tensor; readonly logits: Tensor; readonly rows: number }[];

/** What is known of a drafter before it is loaded. */
export interface DrafterDeclaration {
  /** Which of the target's residual streams it observes: 0 is the embedding, and l + 1 the output of layer l. */
  readonly reads: readonly number[];
  readonly state: readonly StateSpec[];
}

/** Guesses how sequences continue. A poor guess costs time, never correctness. */
export interface Drafter extends Pick<DrafterDeclaration, "reads"> {
  /** Records the ops that guess `depth` tokens after each drafted anchor. Leaves the target's state alone. */
  propose(g: Graph, feed: Feed<DraftBatch>, block: DraftBlock): DraftTrace;
  /**
   * Records the ops that take in every row of the target's forward. `seen` has the streams that it `reads`.
   * What a row leaves behind is filed under its position, so a row that is later taken back is simply written
   * over, and nothing waits for the host to accept it.
   */
  observe(g: Graph, feed: Feed<DraftBatch>, step: Step, seen: readonly Tensor[]): void;
}

/** Indices for a copy: `index` of row i of each segment, and -1 for the rows that pad the forward. */
export function indexPerRow(
  feed: Feed<DraftBatch>,
  rowCount: number,
  index: (segment: Segment, i: number) => number,
): Region {
  return feed.integers(rowCount, ({ segments }) => {
    const indices = new Int32Array(rowCount).fill(-1);
    indices.set(segments.flatMap((segment) => segment.tokens.map((_, i) => index(segment, i))));
    return indices;
  });
}
