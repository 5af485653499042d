// The operations that a back end implements; draft-ops.ts, vision-ops.ts and sampling.ts have the rest.
// reference/ holds the definition of each, as plain code.
// Tensors are F32 unless an op says otherwise.

import { DELTA_HEAD, type HadamardBlock } from "../weights/kernel-sizes.ts";
import type { DraftOp } from "./draft-ops.ts";
import type { HalfOp } from "./half-ops.ts";
import type { SampleOp } from "./sampling.ts";
import type { Step } from "./step.ts";
import type { DeviceBuffer, EmbeddingTable, Matrix, Region, Rotated, Tensor } from "./tensor.ts";
import type { VisionOp } from "./vision-ops.ts";

export {
  ATTENTION_HEADS,
  CONV_TAPS,
  DELTA_HEAD,
  HADAMARD_BLOCKS,
  type HadamardBlock,
  K_TILE,
  MAX_TOP_K,
} from "../weights/kernel-sizes.ts";

/** Tokens in one block of the KV cache. */
export const KV_BLOCK = 64;
/** The most parts into which any back end divides one row's attention. Each needs working memory. */
export const MAX_ATTENTION_SPLITS = 64;
/** The values that share a scale in an 8-bit or 4-bit cache. */
export const KV_GROUP = 64;

/** gain * x / sqrt(mean(x^2) + epsilon). */
export interface Norm {
  readonly gain: DeviceBuffer;
  readonly epsilon: number;
}

/** The basis that a ternary matrix is stored in: H(signs * x), where H transforms each run of `block` inputs. */
export interface Rotation {
  /** Divides the width. */
  readonly block: HadamardBlock;
  /** F32 [width], each 1 or -1. Absent exactly when `block` is 1. */
  readonly signs?: DeviceBuffer;
}

export const NO_ROTATION: Rotation = { block: 1 };

/** out = signs * H(table[token]). */
export interface EmbedOp {
  readonly kind: "embed";
  readonly tokens: Region;
  readonly table: EmbeddingTable;
  readonly rotation: Rotation;
  readonly out: Tensor;
}

/** What `rotate` does to its input first. */
export type Prologue =
  | { readonly kind: "none" }
  | { readonly kind: "norm"; readonly norm: Norm }
  /** Each run of DELTA_HEAD is normed alone, then multiplied by silu of the last columns of `gate`. */
  | { readonly kind: "gatedHeadNorm"; readonly norm: Norm; readonly gate: Tensor };

/** out = H(signs * prologue(x)), rounded as the phase and `precisionOf` allow. The width is a multiple of 128. */
export interface RotateOp {
  readonly kind: "rotate";
  readonly x: Tensor;
  readonly prologue: Prologue;
  readonly rotation: Rotation;
  readonly out: Rotated;
}

/** out = residual + W x, or silu(W_gate x) * (W_up x) for a gate/up matrix. W = (code - 1) * scale. */
export interface MatmulOp {
  readonly kind: "matmul";
  readonly x: Rotated;
  readonly matrix: Matrix;
  /** Never given with a gate/up matrix. */
  readonly residual?: Tensor;
  readonly out: Tensor;
}

/** out = W norm(x), with W an unrotated F32 [out.width, x.width]. */
export interface NormProjectOp {
  readonly kind: "normProject";
  readonly x: Tensor;
  readonly norm: Norm;
  readonly weights: DeviceBuffer;
  readonly out: Tensor;
}

export interface DeltaNetWeights {
  readonly keyHeads: number;
  readonly valueHeads: number;
  /** [convWidth, CONV_TAPS]. The last tap meets the current row. */
  readonly conv: DeviceBuffer;
  /** [valueHeads]: -exp(A_log). */
  readonly decayRate: DeviceBuffer;
  /** [valueHeads]. */
  readonly decayBias: DeviceBuffer;
  /** Added to the squared length of each query and key before it is normalised. */
  readonly lengthEpsilon: number;
}

export interface RecurrentState {
  /** [slot, valueHead, value, key]. */
  readonly matrices: DeviceBuffer;
  /**
   * [slot, bank, journalRows, journalWidth]: raw inputs (convWidth of `qkv`, then `gates`) of the
   * CONV_TAPS - 1 rows last folded into `matrices`, and of every row after them.
   */
  readonly journal: DeviceBuffer;
  readonly journalRows: number;
}

/**
 * The gated delta net: convolution, normalisation and recurrence. For each segment it replays `replay`
 * journalled rows, runs the new ones, stores the matrices as they stand after `commit` of those, and
 * journals the rest. A sequence's first forward (`start` 0) reads neither journal nor matrices, and the
 * matrices also count as zero while `start` equals `replay`. Within a phase, a row's arithmetic is the same
 * whether it is new or replayed, and however the rows are divided among forwards. It is the same in both
 * phases unless the back end's `Settling` has chunks.
 */
export interface DeltaNetOp {
  readonly kind: "deltaNet";
  readonly step: Step;
  /** Rows begin with q, k and v, before the convolution. */
  readonly qkv: Tensor;
  /** [rows, 2 * valueHeads]: a, then b. */
  readonly gates: Tensor;
  readonly weights: DeltaNetWeights;
  readonly state: RecurrentState;
  /** [rows, valueHeads * DELTA_HEAD]. Padding rows are unspecified. */
  readonly out: Tensor;
}

export interface Rope {
  /** Dimension i is rotated with dimension i + pairs. At most half the head size. */
  readonly pairs: number;
  /** F32 [pairs]. The angle is the F32 product of position and frequency. */
  readonly frequencies: DeviceBuffer;
  /** i32 [pairs]: 0, 1 or 2, for the row's time, height or width position. */
  readonly axes: DeviceBuffer;
  /** Multiplies every cosine and sine. It is 1 except under YaRN. */
  readonly scale: number;
}

export interface AttentionWeights {
  readonly heads: number;
  /** Divides `heads`. */
  readonly kvHeads: number;
  /** One of ATTENTION_HEADS. */
  readonly headDim: number;
  /** Whether each query is followed by a gate, whose sigmoid multiplies the head's output. */
  readonly gated: boolean;
  /** QK-norm: both or neither, with the same epsilon. */
  readonly queryNorm?: Norm;
  readonly keyNorm?: Norm;
  readonly rope: Rope;
}

export const KV_BITS = [16, 8, 4] as const;
export type KvBits = (typeof KV_BITS)[number];

export interface KvCache {
  /**
   * [block, key or value, kvHead] of tiles. Unwritten entries may hold anything, NaN scales too.
   *
   * - At 16 bits a tile is F16 [KV_BLOCK, headDim].
   * - At 8 it is int8 codes of that shape, then F16 scales [KV_BLOCK, headDim / KV_GROUP]. An entry is
   *   code * scale, which may be rounded to F16. A row reads even its own key as it was stored.
   * - At 4 the codes are -8 to 7, eight to a 32-bit word: the even ones from bit 0, and the odd ones from bit 16.
   *   A scale has a sign, so that its group's largest magnitude is the code -8. Keys and queries first go through
   *   the Hadamard transform of a whole head, which keeps the scores and spreads outliers (QuaRot, arXiv 2404.00456).
   */
  readonly pool: DeviceBuffer;
  readonly bits: KvBits;
  /** i32 [slot, blocksPerSlot]: the pool block that holds each run of KV_BLOCK cache indices. */
  readonly blockTable: DeviceBuffer;
  readonly blocksPerSlot: number;
}

/**
 * Grouped-query attention: applies QK-norm and RoPE, stores k and v, attends with scores scaled by
 * 1 / sqrt(headDim), and applies the gate. With no query heads it only stores: it then reads no segment, and
 * `out` is empty.
 */
export interface AttentionOp {
  readonly kind: "attention";
  readonly step: Step;
  /** All queries, each followed by its gate if it has one, then all keys, then all values. */
  readonly qkv: Tensor;
  readonly weights: AttentionWeights;
  readonly cache: KvCache;
  /** If not, a row also sees the later rows of its segment, and the phase is `decode`. */
  readonly causal: boolean;
  /** [rows, heads * headDim]. Padding rows are unspecified. */
  readonly out: Tensor;
}

/** One side of a copy. Row i begins at word `(indices ? indices[i] : i) * stride + column` of `place`. */
export interface Rows {
  readonly place: Tensor | Region;
  readonly stride: number;
  readonly column: number;
  /** i32 [count]. A negative index on either side leaves that row out. */
  readonly indices?: Tensor | Region;
}

/** Copies `count` rows of `width` words, bit for bit. No word is written twice, or both read and written. */
export interface CopyRowsOp {
  readonly kind: "copyRows";
  readonly from: Rows;
  readonly to: Rows;
  readonly count: number;
  readonly width: number;
}

/**
 * Each row's k largest entries as (i32 column, F32 value) pairs, falling, the lower column first on ties.
 * The two zeros tie. A NaN ranks above every number, so that the host sees it.
 */
export interface TopKOp {
  readonly kind: "topK";
  readonly x: Tensor;
  readonly k: number;
  readonly out: Tensor;
}

export type Op =
  | EmbedOp
  | RotateOp
  | MatmulOp
  | NormProjectOp
  | DeltaNetOp
  | AttentionOp
  | CopyRowsOp
  | TopKOp
  | SampleOp
  | HalfOp
  | DraftOp
  | VisionOp;

type DeltaHeads = Pick<DeltaNetWeights, "keyHeads" | "valueHeads">;

export function convWidth({ keyHeads, valueHeads }: DeltaHeads): number {
  return (2 * keyHeads + valueHeads) * DELTA_HEAD;
}

/** Floats in a journal row, padded so that every row is 16-byte aligned. */
export function journalWidth(heads: DeltaHeads): number {
  return convWidth(heads) + 4 * Math.ceil(heads.valueHeads / 2);
}

export function qkvWidth({
  heads,
  kvHeads,
  headDim,
  gated,
}: Pick<AttentionWeights, "heads" | "kvHeads" | "headDim" | "gated">): number {
  return ((gated ? 2 : 1) * heads + 2 * kvHeads) * headDim;
}

/** One head's keys, or its values, in a block of a KvCache. */
export function kvTileBytes(headDim: number, bits: KvBits): number {
  return KV_BLOCK * ((headDim * bits) / 8 + (bits === 16 ? 0 : (2 * headDim) / KV_GROUP));
}

export function kvBlockBytes(
  { kvHeads, headDim }: Pick<AttentionWeights, "kvHeads" | "headDim">,
  bits: KvBits = 16,
): number {
  return 2 * kvHeads * kvTileBytes(headDim, bits);
}
