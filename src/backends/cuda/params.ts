import { MAX_ATTENTION_SPLITS } from "../../graph/ops.ts";
import { MAX_DECODE_ROWS } from "../../graph/tensor.ts";
import { PARAMS, type ParamsTable } from "../params.ts";

/** Sizes that the kernels and their lowering must agree on. cuda/*.cu says what each is for. */
export const CUDA_CONSTANTS = {
  TILE_ROWS: 16,
  RECORD_BYTES: 4352,
  TRIT_RECORD_BYTES: 3584,
  COLUMN_BYTES: 1056,
  SQUARES_BYTES: 4 * MAX_DECODE_ROWS,
  /** On Hopper, warp groups multiply from this many operands of eight columns. */
  GROUPED_OPERANDS: 3,
  SIDE_OUTPUTS: 6,
  SIDE_ROWS: 4,
  DECODE_TILES: 3,
  DECODE_MAX_STAGES: 6,
  PARTIAL_PADDING: 4,
  PERSISTENT_MIN_STAGES: 10,
  PERSISTENT_MAX_STAGES: 14,
  PERSISTENT_MAX_CHUNKS: 8,
  PERSISTENT_HEADER: 64,
  PERSISTENT_THREADS: 608,
  PERSISTENT_STAGE_RECORDS: 3,
  PERSISTENT_STATIC_BYTES: 13312,
  PERSISTENT_INPUT_BYTES: 144,
  WIDE_COLUMNS: 64,
  WIDE_SETS: 3,
  WIDE_STAGES: 7,
  WIDE_STAGE_BYTES: 30720,
  CLUSTER_BLOCKS: 4,
  CLUSTER_STAGES: 4,
  CLUSTER_INBOX_BYTES: 98304,
  PREFILL_STAGES: 5,
  /** How many times its smallest scale a row's largest may be, for int8 prefill. docs/quality.md has the cost. */
  MAX_SPREAD: 6,
  FOLDED_MAX_STAGES: 8,
  FOLDED_MAX_SPLITS: 8,
  PROJECT_ROWS: 64,
  PROJECT_OUTPUTS: 96,
  PROJECT_SLICE: 128,
  AFFINE_RECORD_BYTES_4: 2560,
  AFFINE_RECORD_BYTES_8: 2304,
  AFFINE_STAGES: 3,
  AFFINE_WARPS: 7,
  STREAM_TILES: 6,
  STREAM_STAGE_BYTES: 32768,
  STREAM_MAX_STAGES: 6,
  DELTA_SLICE: 16,
  DELTA_SCANNERS: 128,
  DELTA_TEAM: 96,
  DELTA_TEAM_BYTES: 19968,
  DELTA_BATCH: 8,
  DELTA_STREAM_THREADS: 256,
  DELTA_STREAM_BYTES: 100928,
  DELTA_CHUNK: 16,
  DELTA_BLOCK_HEADS: 8,
  DELTA_BLOCK_VALUES: 64,
  DELTA_KEY_BYTES: 16384,
  DELTA_VALUE_BYTES: 2112,
  DELTA_SCAN_BYTES: 91648,
  HOPPER_PAIRS: 128,
  KEY_TILE: 32,
  QUERY_TILE: 64,
  KV_PADDING: 8,
  RAW_STAGES: 3,
  MAX_SPLITS: MAX_ATTENTION_SPLITS,
  SPLIT_EXTRA: 4,
  MERGE_THREADS: 64,
  SHORT_GROUP: 8,
  /** The shared memory of `attention_short`, apart from 256 bytes for each dimension of a head. */
  SHORT_BYTES: 39456,
  TOP_K_SLICE: 2048,
  /** What the sample op keeps of each such slice between its launches. */
  SAMPLE_SLICE_WORDS: 90,
  COPY_WORDS: 1024,
  ROW_THREADS: 128,
  LINEAR_TILE: 128,
  LINEAR_STAGES: 3,
  STAGE_INPUTS: 64,
  /** An eighth of the 27B's vision tower's width, so that 4,096 patches make one full wave on an H100. */
  WIDE_OUTPUTS: 144,
  WIDE_RING_BYTES: 212992,
  HALF_WARPS: 8,
  PATCH_QUERIES: 128,
  PATCH_STRIDE: 72,
} as const;

/** What a decode matmul needs to finish a side projection. With none, `sideOutputs` is 0. */
export const SIDE_SUMS = {
  buffers: { sidePartials: "const float", sideOut: "float" },
  scalars: { sideOutputs: "uint32_t" },
} as const;

/** The next matmul of the same kind, whose first weights this one brings into the L2 cache. */
const NEXT = {
  buffers: { nextWeights: "const void" },
  scalars: { nextTiles: "uint32_t", nextChunks: "uint32_t" },
} as const;

/** The delta net after a wide matmul, whose first `stateHeads` matrices that brings into the L2 cache. */
export const NEXT_STATES = {
  buffers: { segments: "const SegmentRecord", matrices: "const float" },
  scalars: { valueHeads: "uint32_t", stateHeads: "uint32_t" },
} as const;

/** A matmul's part of the plan that prefetch.ts makes. */
const PREFETCH = {
  nanosecondsPerByte: "float",
  prefetchFrom: "float",
  prefetchTo: "float",
  prefetchNext: "float",
  prefetchDelay: "uint32_t",
} as const;

/** What both kinds of decode matmul take. `normed` has it apply the factor of its input's norm. */
export const DECODE_COMMON = {
  buffers: { ...PARAMS.Matmul.buffers, ...SIDE_SUMS.buffers, ...NEXT.buffers },
  scalars: {
    ...PARAMS.Matmul.scalars,
    ...SIDE_SUMS.scalars,
    ...NEXT.scalars,
    normed: "uint32_t",
  },
} as const;

/** With `narrows`, a kernel also leaves its result as an affine matmul reads it. These come last in a struct. */
const NARROWING = {
  buffers: { narrowedOut: "void" },
  scalars: { narrows: "uint32_t" },
} as const;

export const CUDA_PARAMS = {
  ...PARAMS,
  /**
   * `columns` is the width of one pass of the decode matmul. Blocks past `rowBlocks` in y begin a side projection,
   * and each of their warps takes `sideRows`.
   */
  RotateColumns: {
    buffers: { ...PARAMS.Rotate.buffers, sideWeights: "const float", sidePartials: "float" },
    scalars: {
      ...PARAMS.Rotate.scalars,
      columns: "uint32_t",
      rowBlocks: "uint32_t",
      sideOutputs: "uint32_t",
      sideRows: "uint32_t",
    },
  },
  /** `data` has rows of BF16 if `fromBrains`, and otherwise codes beside `scaleBias`. */
  AffineRepack: {
    buffers: { data: "const void", scaleBias: "const float", records: "void" },
    scalars: { outputs: "uint32_t", inputs: "uint32_t", gateUp: "uint32_t", fromBrains: "uint32_t" },
  },
  /** `largest` gets each row's largest scale, and `refused` a 1 unless the scales can be folded. */
  Survey: {
    buffers: { weights: "const void", largest: "uint32_t", refused: "uint32_t" },
    scalars: { inputs: "uint32_t", outputs: "uint32_t" },
  },
  /** The sums of more than one split meet in `partials`. */
  FoldedMatmul: {
    buffers: { ...PARAMS.Matmul.buffers, largest: "const uint32_t", partials: "void" },
    scalars: { ...PARAMS.Matmul.scalars, splits: "uint32_t", stages: "uint32_t" },
  },
  /** `nextShares` is the blocks or clusters that divide the next matmul's outputs, or 0 unless it is wide too. */
  WideMatmul: {
    buffers: { ...DECODE_COMMON.buffers, ...NEXT_STATES.buffers },
    scalars: { ...DECODE_COMMON.scalars, ...NEXT_STATES.scalars, passes: "uint32_t", nextShares: "uint32_t" },
  },
  SlicedProject: {
    buffers: { ...PARAMS.NormProject.buffers, partials: "float" },
    scalars: PARAMS.NormProject.scalars,
  },
  /** Prefill prepares its chunks in `vectors`. */
  DeltaScan: {
    buffers: { ...PARAMS.DeltaNet.buffers, vectors: "void" },
    scalars: { ...PARAMS.DeltaNet.scalars, segmentCount: "uint32_t" },
  },
  /** The runs of rows divide `sharedBlocks` among them. A lone row that sees at most `shortKeys` needs no merge. */
  Attend: {
    buffers: PARAMS.Attention.buffers,
    scalars: {
      ...PARAMS.Attention.scalars,
      segmentCount: "uint32_t",
      sharedBlocks: "uint32_t",
      shortKeys: "uint32_t",
    },
  },
  /** `inputParts` is the copies in which a resident input comes, and 0 if it comes a chunk with each stage. */
  DecodeMatmul: {
    buffers: DECODE_COMMON.buffers,
    scalars: {
      ...DECODE_COMMON.scalars,
      ...PREFETCH,
      columns: "uint32_t",
      stages: "uint32_t",
      inputParts: "uint32_t",
      earlyStages: "uint32_t",
    },
  },
  /**
   * `x` is the first matmul's rotated input, of `mixed` entries. `stream` gets the third's result, and `out` the fourth's
   * `outputs`. `nextWeights` is the gate/up matrix of the next such launch, or `nextTiles` is 0.
   */
  Persistent: {
    buffers: {
      x: "const void",
      residual: "const float",
      stream: "float",
      out: "float",
      banks: "float",
      outWeights: "const void",
      gateUpWeights: "const void",
      downWeights: "const void",
      inWeights: "const void",
      hiddenSigns: "const float",
      innerSigns: "const float",
      gateUpGain: "const float",
      inGain: "const float",
      sideWeights: "const float",
      sideOut: "float",
      nextWeights: "const void",
    },
    scalars: {
      mixed: "uint32_t",
      hidden: "uint32_t",
      inner: "uint32_t",
      outputs: "uint32_t",
      sideOutputs: "uint32_t",
      epsilon: "float",
      bank: "uint32_t",
      bankWords: "uint32_t",
      stages: "uint32_t",
      nextTiles: "uint32_t",
    },
  },
  AffineMatmul: {
    buffers: { ...PARAMS.DenseMatmul.buffers, ...NEXT.buffers, ...NARROWING.buffers },
    scalars: {
      ...PARAMS.DenseMatmul.scalars,
      ...NEXT.scalars,
      ...PREFETCH,
      nextBlocks: "uint32_t",
      ...NARROWING.scalars,
    },
  },
  NarrowingNorm: {
    buffers: { ...PARAMS.Norm.buffers, ...NARROWING.buffers },
    scalars: { ...PARAMS.Norm.scalars, ...NARROWING.scalars },
  },
  NarrowingBlockConv: {
    buffers: { ...PARAMS.BlockConv.buffers, ...NARROWING.buffers },
    scalars: { ...PARAMS.BlockConv.scalars, ...NARROWING.scalars },
  },
} as const satisfies ParamsTable;
