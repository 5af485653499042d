// The one definition of each kernel's parameters. The build turns these tables into params.h for the
// native code, and launch.ts orders a launch's arguments by them. A device whose lowering needs a struct
// of its own adds a table beside that lowering.

/** The type that a buffer points to. `void` is a layout of the back end's own. */
type Pointee = `${"const " | ""}${
  | "void"
  | "float"
  | "int32_t"
  | "uint32_t"
  | "uint16_t"
  | "RowRecord"
  | "SampleRecord"
  | "SegmentRecord"}`;

export interface Params {
  readonly buffers: Readonly<Record<string, Pointee>>;
  readonly scalars: Readonly<Record<string, "uint32_t" | "float">>;
}

export type ParamsTable = Readonly<Record<string, Params>>;

/** Values of `RotateParams.prologue`. */
export const PROLOGUES = ["none", "norm", "gatedHeadNorm"] as const;

export const PARAMS = {
  /**
   * Moves `rows` rows, a multiple of the device's row tile, from the checkpoint's layout to the device's.
   * When `gateUp`, the first half are gate rows and the second half the matching up rows.
   * `repack_trits` takes the same, and never meets code 3.
   */
  Repack: {
    buffers: { codes: "const uint32_t", scales: "const uint16_t", out: "void" },
    scalars: { rows: "uint32_t", inputs: "uint32_t", gateUp: "uint32_t" },
  },
  /** Reads `kibibytes` of `data` once, as fast as the device can, and may store anything in `sink[0]`. */
  Probe: {
    buffers: { data: "const uint32_t", sink: "uint32_t" },
    scalars: { kibibytes: "uint32_t" },
  },
  Embed: {
    buffers: {
      tokens: "const int32_t",
      codes: "const uint32_t",
      scales: "const uint16_t",
      signs: "const float",
      out: "float",
    },
    scalars: { rows: "uint32_t", width: "uint32_t", block: "uint32_t" },
  },
  /** `gate` rows are `gateStride` apart, and their last `width` entries are the gate. */
  Rotate: {
    buffers: {
      x: "const float",
      signs: "const float",
      gain: "const float",
      gate: "const float",
      out: "void",
    },
    scalars: {
      rows: "uint32_t",
      width: "uint32_t",
      block: "uint32_t",
      prologue: "uint32_t",
      gateStride: "uint32_t",
      epsilon: "float",
    },
  },
  /** `outputs` counts rows of weights, so a gate/up matmul writes half as many columns. `inputs` counts the padding. */
  Matmul: {
    buffers: { x: "const void", weights: "const void", residual: "const float", out: "float" },
    scalars: {
      rows: "uint32_t",
      inputs: "uint32_t",
      outputs: "uint32_t",
      gateUp: "uint32_t",
      hasResidual: "uint32_t",
    },
  },
  /** As `Repack`, for a multiple of HALF_TILE rows of BF16 or F16. */
  HalfRepack: {
    buffers: { source: "const uint16_t", weights: "uint16_t", scales: "float" },
    scalars: { rows: "uint32_t", inputs: "uint32_t", gateUp: "uint32_t", isBf16: "uint32_t" },
  },
  HalfEmbed: {
    buffers: { tokens: "const int32_t", weights: "const uint16_t", scales: "const float", out: "float" },
    scalars: { width: "uint32_t" },
  },
  /** `narrowed` is gain * x in the device's own form, and `factors` what each of its rows is to be multiplied by. */
  HalfMatmul: {
    buffers: {
      x: "const float",
      gain: "const float",
      narrowed: "void",
      factors: "float",
      weights: "const uint16_t",
      scales: "const float",
      residual: "const float",
      out: "float",
    },
    scalars: {
      rows: "uint32_t",
      inputs: "uint32_t",
      outputs: "uint32_t",
      gateUp: "uint32_t",
      hasNorm: "uint32_t",
      hasResidual: "uint32_t",
      epsilon: "float",
    },
  },
  NormProject: {
    buffers: { x: "const float", gain: "const float", weights: "const float", out: "float" },
    scalars: { rows: "uint32_t", inputs: "uint32_t", outputs: "uint32_t", epsilon: "float" },
  },
  DeltaNet: {
    buffers: {
      segments: "const SegmentRecord",
      qkv: "const float",
      gates: "const float",
      conv: "const float",
      decayRate: "const float",
      decayBias: "const float",
      matrices: "float",
      journal: "float",
      out: "float",
    },
    scalars: {
      keyHeads: "uint32_t",
      valueHeads: "uint32_t",
      qkvStride: "uint32_t",
      journalRows: "uint32_t",
      journalWidth: "uint32_t",
      lengthEpsilon: "float",
    },
  },
  /**
   * Shared by the launches of one attention. `queries` and `partials` carry values between them.
   * A windowAttention has its ring as `pool`, no block table, and a `window` and `capacity` that are not 0.
   * Its `kvBits` are always 16, and it is never `causal`. The gains are absent unless `normed` is 1.
   */
  Attention: {
    buffers: {
      rowRecords: "const RowRecord",
      segments: "const SegmentRecord",
      qkv: "const float",
      queryGain: "const float",
      keyGain: "const float",
      frequencies: "const float",
      axes: "const int32_t",
      blockTable: "const int32_t",
      pool: "uint16_t",
      queries: "void",
      partials: "float",
      out: "float",
    },
    scalars: {
      rows: "uint32_t",
      heads: "uint32_t",
      kvHeads: "uint32_t",
      headDim: "uint32_t",
      gated: "uint32_t",
      normed: "uint32_t",
      causal: "uint32_t",
      ropePairs: "uint32_t",
      ropeScale: "float",
      blocksPerSlot: "uint32_t",
      splits: "uint32_t",
      window: "uint32_t",
      capacity: "uint32_t",
      kvBits: "uint32_t",
      epsilon: "float",
    },
  },
  /** `fromIndices` and `toIndices` are absent unless the matching `…Indexed` is 1. */
  CopyRows: {
    buffers: {
      from: "const uint32_t",
      to: "uint32_t",
      fromIndices: "const int32_t",
      toIndices: "const int32_t",
    },
    scalars: {
      count: "uint32_t",
      width: "uint32_t",
      fromStride: "uint32_t",
      fromColumn: "uint32_t",
      fromIndexed: "uint32_t",
      toStride: "uint32_t",
      toColumn: "uint32_t",
      toIndexed: "uint32_t",
    },
  },
  /** `scores` is working memory, for logits that are adjusted. A row may be cut into `slices`, which meet in `partials`. */
  Sample: {
    buffers: {
      logits: "const float",
      records: "const SampleRecord",
      tokens: "const int32_t",
      counts: "const int32_t",
      biases: "const float",
      masks: "const uint32_t",
      scores: "float",
      partials: "void",
      out: "uint32_t",
    },
    scalars: { width: "uint32_t", maskWords: "uint32_t", slices: "uint32_t" },
  },
  Norm: {
    buffers: { x: "const float", gain: "const float", out: "float" },
    scalars: { rows: "uint32_t", width: "uint32_t", epsilon: "float" },
  },
  /** `narrowed` is working memory for a device that first rounds x. `outputs` counts rows of weights. */
  DenseMatmul: {
    buffers: {
      x: "const float",
      narrowed: "void",
      data: "const uint32_t",
      scaleBias: "const float",
      residual: "const float",
      out: "float",
    },
    scalars: {
      rows: "uint32_t",
      inputs: "uint32_t",
      outputs: "uint32_t",
      bits: "uint32_t",
      gateUp: "uint32_t",
      hasResidual: "uint32_t",
    },
  },
  BlockConv: {
    buffers: {
      x: "const float",
      coefficients: "const float",
      base: "const float",
      residual: "const float",
      out: "float",
    },
    scalars: {
      rows: "uint32_t",
      width: "uint32_t",
      groups: "uint32_t",
      blockRows: "uint32_t",
      side: "uint32_t",
      hasResidual: "uint32_t",
    },
  },
  Chain: {
    buffers: {
      candidates: "const uint32_t",
      features: "const float",
      records: "const SampleRecord",
      tokens: "int32_t",
      counts: "const int32_t",
      predecessors: "const uint16_t",
      successors: "const uint16_t",
      out: "uint32_t",
    },
    scalars: { depth: "uint32_t", k: "uint32_t", rank: "uint32_t", vocab: "uint32_t" },
  },
  Accept: {
    buffers: { chosen: "const int32_t", tokens: "const int32_t", out: "int32_t" },
    scalars: { drafts: "uint32_t", stride: "uint32_t" },
  },
  /** A row may be searched in `slices`, whose best entries meet in `partials`. */
  TopK: {
    buffers: { x: "const float", partials: "void", out: "uint32_t" },
    scalars: { rows: "uint32_t", width: "uint32_t", k: "uint32_t", slices: "uint32_t" },
  },
  LayerNorm: {
    buffers: { x: "const float", gain: "const float", shift: "const float", out: "float" },
    scalars: { width: "uint32_t", epsilon: "float" },
  },
  /** `narrowed` is x in the device's own form, and `factors` what each of its rows was divided by. */
  Linear: {
    buffers: {
      x: "const float",
      narrowed: "void",
      factors: "float",
      weights: "const uint16_t",
      biases: "const float",
      residual: "const float",
      out: "float",
    },
    scalars: {
      rows: "uint32_t",
      inputs: "uint32_t",
      outputs: "uint32_t",
      activation: "uint32_t",
      hasResidual: "uint32_t",
    },
  },
  /** `prepared` holds `paddedRows` of each head's q, k and v. */
  PatchAttention: {
    buffers: { qkv: "const float", cosSin: "const float", prepared: "void", out: "float" },
    scalars: {
      rows: "uint32_t",
      paddedRows: "uint32_t",
      heads: "uint32_t",
      headDim: "uint32_t",
      firstQuery: "uint32_t",
      queries: "uint32_t",
    },
  },
} as const satisfies ParamsTable;
