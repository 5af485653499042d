import type { VisionSource } from "./vision-types.ts";

/** Inputs that share one scale in a ternary matrix. */
export const GROUP = 128;

export type LayerKind = "linear_attention" | "full_attention";

/** The text model's shape, from `text_config`. */
export interface Geometry {
  readonly vocab: number;
  readonly hidden: number;
  readonly intermediate: number;
  readonly layers: readonly LayerKind[];
  readonly normEpsilon: number;
  readonly maxPositions: number;
  readonly attention: {
    readonly heads: number;
    readonly kvHeads: number;
    readonly headDim: number;
    /** Leading dimensions of a head that RoPE turns. */
    readonly ropeDim: number;
    readonly ropeTheta: number;
    /** Frequencies given to the time, height and width positions, interleaved. */
    readonly ropeSections: readonly [number, number, number];
  };
  readonly deltaNet: {
    readonly keyHeads: number;
    readonly valueHeads: number;
    readonly headDim: number;
    readonly convTaps: number;
  };
}

/** A ternary matrix that stays in its file until rows are asked for. weight = (code - 1) * scale. */
export interface TernarySource {
  readonly outputs: number;
  readonly inputs: number;
  /**
   * Fills `codes` (inputs / 16 words a row, lowest bits first) and `scales` (inputs / GROUP F16 bit
   * patterns a row) with `count` rows from row `first`.
   */
  readRows(first: number, count: number, codes: Uint32Array, scales: Uint16Array): void;
}

/** An opened, validated model. Names are the checkpoint's, without the `language_model.` prefix. */
export interface Checkpoint extends Disposable {
  /** The folder of an MLX pack, or the GGUF or q27 file. */
  readonly directory: string;
  readonly geometry: Geometry;
  readonly stopTokens: readonly number[];
  /** Whether `mlxfast synth` wrote the weights. Results from such a pack must say so. */
  readonly synthetic: boolean;
  /** Length of one Hadamard transform. */
  readonly rotationBlock: number;
  /** The +1 or -1 that multiplies each of `width` inputs before the transform. */
  signs(width: number): Float32Array;
  /** A whole F32 tensor, such as `model.norm.weight`. */
  floats(name: string): Float32Array;
  /** `-exp(A_log)` of a mixer such as `model.layers.0.linear_attn`. A GGUF stores this, and not `A_log`. */
  decayRates(mixer: string): Float32Array;
  /** A packed module, such as `model.layers.0.mlp.up_proj`. */
  ternary(path: string): TernarySource;
  /** Present if the files have a vision tower. Calling it checks the tower's tensors. */
  readonly vision?: () => VisionSource;
}

/** How one tensor is stored. */
export interface Storage {
  readonly type: string;
  readonly bytes: number;
}
