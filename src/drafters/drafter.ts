import type { Feed } from "../graph/feed.ts";
import type { Graph } from "../graph/graph.ts";
import type { SegmentInput, Step } from "../graph/step.ts";
import type { Tensor } from "../graph/tensor.ts";

/** A pass of the target, as a drafter's program is told about it. */
export interface DraftPass {
  readonly segments: readonly SegmentInput[];
  /** Those segments that are to be drafted. Each holds its anchor, then a placeholder for each draft. */
  readonly drafted: readonly SegmentInput[];
}

export interface Draft {
  /** i32 [streams, depth]. */
  readonly tokens: Tensor;
  /** What the output head read and gave, for checking against an oracle: `rows` live rows in each. */
  readonly trace: readonly { readonly hidden: Tensor; readonly logits: Tensor; readonly rows: number }[];
}

/** Guesses how sequences continue. A poor guess costs time, never correctness. */
export interface Drafter {
  /** Records the ops that guess `depth` tokens after each drafted anchor. Leaves the target's state alone. */
  propose(g: Graph, feed: Feed<DraftPass>, streams: number, depth: number): Draft;
  /**
   * Records the ops that take in every row of the target's pass. `stream` is the embedding, then each layer's
   * output. What a row leaves behind is filed under its position, so a row that is later taken back is simply
   * written over, and nothing waits for the host to accept it.
   */
  observe(g: Graph, feed: Feed<DraftPass>, step: Step, stream: readonly Tensor[]): void;
}
