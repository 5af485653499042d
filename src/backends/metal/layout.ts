// What the Metal kernels and their lowering must agree on. The build writes it into the kernels' params.h.

import { PARAMS, type ParamsTable } from "../params.ts";

export const SIZES = {
  /** Threads in a SIMD-group. The host refuses a GPU with another width. */
  LANES: 32,
  /** Outputs whose codes and scales are stored together. */
  STRIP_ROWS: 64,
  /** Up to this many rows, a decode matmul runs on scalar arithmetic. */
  MAX_SCALAR_ROWS: 4,
  /** The side of a SIMD-group matrix. */
  TILE: 8,
  /** The layouts of rotated activations: for scalar arithmetic, loaded matrices, tensor ops, built matrices, int8. */
  LAYOUT_SCALAR: 0,
  LAYOUT_TILES: 1,
  LAYOUT_PLAIN: 2,
  LAYOUT_ROW_PAIRS: 3,
  LAYOUT_BYTES: 4,
  /** Outputs in a threadgroup of the matrix decode matmul. */
  VERIFY_OUTPUTS: 32,
  /** Rows and outputs in a SIMD-group of the prefill matmul. */
  PREFILL_SIDE: 32,
  /** Rows and outputs in a threadgroup of `norm_project_tiled`. */
  PROJECT_SIDE: 4,
  /** SIMD-groups in a threadgroup of the delta net. */
  DELTA_SIMDS: 4,
  /** Rows in a chunk of delta_chunks.metal, and the floats that it solves for each chunk and value head. */
  DELTA_CHUNK: 16,
  SOLVED_FLOATS: 2 * 16 * (16 + 1),
  /** Queries in a threadgroup of attention_wide.metal: 16 rows of the 27B model, whose six heads share a key. */
  WIDE_QUERIES: 96,
  /** Queries in a threadgroup of tensor_attention.metal. */
  TENSOR_QUERIES: 64,
  /** Floats that a split of decode attention leaves after a head's sums: the best score, the total, padding. */
  PARTIAL_EXTRA: 4,
  /** SIMD-groups in a threadgroup of a dense matmul. */
  DENSE_SIMDS: 4,
  /** Outputs, inputs and the most rows that a SIMD-group of a dense matmul multiplies at once as matrices. */
  DENSE_SIDE: 32,
  /** Up to this many rows, those SIMD-groups split the inputs. Past it they have outputs of their own. */
  DENSE_SPLIT_ROWS: 64,
  /** Logits in a threadgroup of `sample_scores`. */
  SAMPLE_SLICE: 8192,
  /** Words of a row in a threadgroup of `copy_rows`. */
  COPY_WORDS: 1024,
  /** Kibibytes that a threadgroup of the probe reads. */
  PROBE_KIBIBYTES: 64,
  /** Rows, outputs and inputs that a threadgroup of `linear_tiles` multiplies at once. */
  LINEAR_SIDE: 64,
  /** Queries and keys that a SIMD-group of `patch_attend` scores at once, and the SIMD-groups of a threadgroup. */
  PATCH_QUERIES: 16,
  PATCH_KEYS: 32,
  PATCH_SIMDS: 4,
} as const;

/** How a rotation stores its result. If `narrow`, its integers have 8 bits, and otherwise 13. */
const ROUNDING = { layout: "uint32_t", narrow: "uint32_t" } as const;

export const METAL_PARAMS = {
  ...PARAMS,
  Rotate: { ...PARAMS.Rotate, scalars: { ...PARAMS.Rotate.scalars, ...ROUNDING } },
  /** `simds` counts the SIMD-groups in a threadgroup. */
  Matmul: { ...PARAMS.Matmul, scalars: { ...PARAMS.Matmul.scalars, simds: "uint32_t" } },
  /** `prepared` carries the convolved rows between the launches of a wide pass, and `solved` its chunks. */
  DeltaNet: {
    ...PARAMS.DeltaNet,
    buffers: { ...PARAMS.DeltaNet.buffers, prepared: "float", solved: "float" },
  },
  /** The merge of a decode `Attention`, and the plain `Rotate` of its result. */
  MergeRotate: {
    buffers: {
      rowRecords: "const RowRecord",
      qkv: "const float",
      partials: "const float",
      signs: "const float",
      out: "float",
      rotated: "void",
    },
    scalars: {
      rows: "uint32_t",
      heads: "uint32_t",
      kvHeads: "uint32_t",
      headDim: "uint32_t",
      gated: "uint32_t",
      splits: "uint32_t",
      block: "uint32_t",
      ...ROUNDING,
    },
  },
  /** A decode `Rotate` with a norm, and the `NormProject` of the same rows under the same norm. */
  RotateProject: {
    buffers: {
      x: "const float",
      signs: "const float",
      gain: "const float",
      weights: "const float",
      rotated: "void",
      projected: "float",
    },
    scalars: {
      rows: "uint32_t",
      width: "uint32_t",
      block: "uint32_t",
      outputs: "uint32_t",
      epsilon: "float",
      ...ROUNDING,
    },
  },
} as const satisfies ParamsTable;
