// The ops that only drafters use. A draft decides no token, so unlike the target's ops these may round
// differently at different widths. DFlash 2's activations overflow F16: keep them in F32 or BF16.

import { type AttentionWeights, KV_BLOCK, type Norm } from "./ops.ts";
import type { SampleInputs } from "./sampling.ts";
import type { Step } from "./step.ts";
import { type DenseMatrix, type DeviceBuffer, MAX_SEGMENT_ROWS, type Region, type Tensor } from "./tensor.ts";

export { WINDOW_HEAD } from "../weights/kernel-sizes.ts";

/** out = norm(x). The width is a multiple of 128. */
export interface NormOp {
  readonly kind: "norm";
  readonly x: Tensor;
  readonly norm: Norm;
  readonly out: Tensor;
}

/** out = residual + W x, or silu(W_gate x) * (W_up x), for any number of rows. x and W may be rounded to BF16. */
export interface DenseMatmulOp {
  readonly kind: "denseMatmul";
  readonly x: Tensor;
  readonly matrix: DenseMatrix;
  /** Never given with a gate/up matrix. */
  readonly residual?: Tensor;
  readonly out: Tensor;
}

export interface BlockConv {
  /** [rows, side, lag, group], with two sides and two lags. A group is a multiple of 4 adjacent channels. */
  readonly coefficients: Tensor;
  /** F32 [side, lag, channel]. */
  readonly base: DeviceBuffer;
  /** Rows in each sequence's block. The first row of a block has no row before it. */
  readonly blockRows: number;
}

/** out[i] = residual[i] + the sum over both lags of (base + coefficients[i]) * x[i - lag]. */
export interface BlockConvOp extends BlockConv {
  readonly kind: "blockConv";
  readonly x: Tensor;
  readonly side: 0 | 1;
  readonly residual?: Tensor;
  readonly out: Tensor;
}

export interface WindowCache {
  /**
   * F16 [slot, key or value, kvHead, capacity, headDim]. Cache index i is entry i % capacity. Unwritten
   * entries may hold anything.
   */
  readonly ring: DeviceBuffer;
  /** A multiple of KV_BLOCK, and at least `window` + MAX_SEGMENT_ROWS. */
  readonly capacity: number;
  readonly window: number;
}

/** The least capacity for a window. */
export function ringCapacity(window: number): number {
  return KV_BLOCK * Math.ceil((window + MAX_SEGMENT_ROWS) / KV_BLOCK);
}

/**
 * An AttentionOp over a ring, which stores k and v for each segment's last `capacity` rows. A row attends to
 * the indices from its own - `window` + 1 to the end of its segment, so to later rows too.
 * With no query heads it only stores, and `out` is empty. With them, the phase is `decode`.
 */
export interface WindowAttentionOp {
  readonly kind: "windowAttention";
  readonly step: Step;
  readonly qkv: Tensor;
  /** The head size is WINDOW_HEAD. */
  readonly weights: AttentionWeights;
  readonly cache: WindowCache;
  /** [rows, heads * headDim]. Padding rows are unspecified. */
  readonly out: Tensor;
}

/**
 * DFlash 2's selector. Each chain walks `depth` consecutive rows from its anchor. In a row, candidate y scores
 * its logit + sum(predecessors[previous token] * features * successors[y]). The winner is drawn from those scores
 * as SampleOp would draw it, with the noise of each candidate's token, except that top-p's share is of all the
 * candidates. A greedy row takes the first of the best. Whatever the scores, even NaN, the winner is a candidate.
 */
export interface ChainOp extends SampleInputs {
  readonly kind: "chain";
  readonly chains: number;
  readonly depth: number;
  /** What topK gives. */
  readonly candidates: Tensor;
  /** [rows, rank], where the rank is a multiple of 128. */
  readonly features: Tensor;
  /** i32 [chains, 1 + depth]: each anchor, after which the walk writes its winners. */
  readonly tokens: Region;
  /** Both BF16 [vocab, rank]. */
  readonly predecessors: DeviceBuffer;
  readonly successors: DeviceBuffer;
  /** Each row's token as i32, then its candidates' scores before any penalty. */
  readonly out: Tensor;
}

/** How many drafts are accepted: the first row i below `drafts` that did not choose tokens[i + 1], or `drafts`. */
export interface AcceptOp {
  readonly kind: "accept";
  /** Column 0 is each row's token, as i32. */
  readonly chosen: Tensor;
  /** i32 [1 + drafts]: what the rows read. */
  readonly tokens: Region;
  readonly drafts: number;
  /** One i32. */
  readonly out: Tensor;
}

export type DraftOp = NormOp | DenseMatmulOp | BlockConvOp | WindowAttentionOp | ChainOp | AcceptOp;
