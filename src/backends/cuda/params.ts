import { MAX_ATTENTION_SPLITS } from "../../graph/ops.ts";
import { PARAMS, type ParamsTable } from "../params.ts";

/** Sizes that the kernels and their lowering must agree on. cuda/*.cu says what each is for. */
export const CUDA_CONSTANTS = {
  TILE_ROWS: 16,
  RECORD_BYTES: 4352,
  TRIT_RECORD_BYTES: 3584,
  COLUMN_BYTES: 1056,
  DECODE_WARPS: 12,
  SIDE_OUTPUTS: 6,
  DECODE_TILES: 3,
  DECODE_MAX_STAGES: 8,
  PARTIAL_STRIDE: 52,
  PREFILL_STAGES: 5,
  DENSE_ROWS: 16,
  DENSE_OUTPUTS: 24,
  DENSE_STAGES: 4,
  AFFINE_ROW_BYTES: 176,
  STREAM_TILES: 6,
  STREAM_STAGE_BYTES: 32768,
  STREAM_MAX_STAGES: 6,
  DELTA_SLICE: 16,
  DELTA_THREADS: 224,
  KEY_TILE: 32,
  QUERY_TILE: 64,
  KV_PADDING: 8,
  RAW_STAGES: 3,
  MAX_SPLITS: MAX_ATTENTION_SPLITS,
  SPLIT_EXTRA: 4,
  TOP_K_SLICE: 2048,
  COPY_WORDS: 1024,
  ROW_THREADS: 128,
  LINEAR_TILE: 128,
  LINEAR_STAGES: 3,
  STAGE_INPUTS: 64,
  HALF_WARPS: 8,
  PATCH_QUERIES: 128,
  PATCH_STRIDE: 72,
} as const;

export const CUDA_PARAMS = {
  ...PARAMS,
  /** `columns` is the width of one pass of the decode matmul. */
  RotateColumns: {
    buffers: PARAMS.Rotate.buffers,
    scalars: { ...PARAMS.Rotate.scalars, columns: "uint32_t" },
  },
  Attend: {
    buffers: PARAMS.Attention.buffers,
    scalars: { ...PARAMS.Attention.scalars, segmentCount: "uint32_t" },
  },
  /**
   * A matmul, and a NormProject of the same row count that the last `sideBlocks` carry out.
   * `inputParts` is the copies in which a resident input comes, and 0 if it comes a chunk with each stage.
   */
  DecodeMatmul: {
    buffers: {
      ...PARAMS.Matmul.buffers,
      sideX: "const float",
      sideGain: "const float",
      sideWeights: "const float",
      sideOut: "float",
      nextWeights: "const void",
    },
    scalars: {
      ...PARAMS.Matmul.scalars,
      columns: "uint32_t",
      stages: "uint32_t",
      inputParts: "uint32_t",
      earlyStages: "uint32_t",
      prefetchedRecords: "uint32_t",
      nextBlocks: "uint32_t",
      nextTiles: "uint32_t",
      nextChunks: "uint32_t",
      sideBlocks: "uint32_t",
      sideInputs: "uint32_t",
      sideOutputs: "uint32_t",
      sideEpsilon: "float",
    },
  },
} as const satisfies ParamsTable;
