// The hot kernels' variants. Which is fastest depends on the GPU, so `mlxfast tune` chooses among them.

import {
  type DenseMatrix,
  MAX_DECODE_ROWS,
  type Precision,
  precisionOf,
  type Rotated,
} from "../../graph/tensor.ts";
import { ceilDiv, roundUp } from "../launch.ts";
import { SIZES } from "./layout.ts";

const {
  DENSE_SIDE,
  DENSE_SIMDS,
  LAYOUT_BYTES,
  LAYOUT_PLAIN,
  LAYOUT_ROW_PAIRS,
  LAYOUT_SCALAR,
  LAYOUT_TILES,
  STRIP_ROWS,
  TILE,
  VERIFY_OUTPUTS,
} = SIZES;

/** A kernel, the rows, outputs and SIMD-groups of its threadgroups, and the layout of activations it reads. */
export interface Tiling {
  readonly kernel: string;
  readonly rows: number;
  readonly outputs: number;
  readonly simds: number;
  readonly layout: number;
  /** Whether the activations are rounded to 8 bits. */
  readonly int8?: boolean;
}

type Variant = (rows: number) => Tiling;

function scalar(simds: number, wide = false): Variant {
  const [name, each] = wide ? ["wide", 8] : ["rows", 4];
  return (rows) => ({
    kernel: `matmul_${name}_${rows}`,
    rows,
    outputs: each * simds,
    simds,
    layout: LAYOUT_SCALAR,
  });
}

/** The fewest passes of at most `most` rows, and then the lowest tile that covers the rows in as many. */
function fitted(rows: number, most: number, step: number): number {
  return roundUp(ceilDiv(rows, ceilDiv(rows, most)), step);
}

/** The weights are staged in threadgroup memory, or with `registers` are not. */
function tiles(most: number, simds: number, registers = false): Variant {
  return (all) => {
    const rows = fitted(all, most, TILE);
    return {
      kernel: `matmul_${registers ? "registers" : "tiles"}_${rows}x${simds}`,
      rows,
      outputs: VERIFY_OUTPUTS,
      simds,
      layout: registers ? LAYOUT_ROW_PAIRS : LAYOUT_TILES,
    };
  };
}

/**
 * F16 weights are staged, or built in registers, where they may also keep the bias of their masks. Int8 weights
 * meet the activations as two planes of bytes, or as one.
 */
const TENSOR_LAYOUTS = {
  "": LAYOUT_PLAIN,
  registers_: LAYOUT_PLAIN,
  biased_: LAYOUT_PLAIN,
  planes_: LAYOUT_BYTES,
  int8_: LAYOUT_BYTES,
};

function tensorTiles(most: number, simds: number, form: keyof typeof TENSOR_LAYOUTS = ""): Variant {
  return (all) => {
    const rows = fitted(all, most, 2 * TILE);
    return {
      kernel: `tensor_verify_${form}${rows}x${simds}`,
      rows,
      outputs: VERIFY_OUTPUTS,
      simds,
      layout: TENSOR_LAYOUTS[form],
    };
  };
}

function prefill(rows: number): Variant {
  const simds = (2 * rows) / SIZES.PREFILL_SIDE;
  return () => ({
    kernel: `matmul_prefill_${rows}`,
    rows,
    outputs: STRIP_ROWS,
    simds,
    layout: LAYOUT_TILES,
  });
}

function tensorPrefill(rows: number, simds: number): Variant {
  return () => ({
    kernel: `tensor_prefill_${rows}x${simds}`,
    rows,
    outputs: STRIP_ROWS,
    simds,
    layout: LAYOUT_PLAIN,
  });
}

function int8Prefill(simds: number): Tiling {
  const rows = (simds / 2) * SIZES.PREFILL_SIDE;
  return {
    kernel: "tensor_prefill_int8",
    rows,
    outputs: STRIP_ROWS,
    simds,
    layout: LAYOUT_BYTES,
    int8: true,
  };
}

const SCALAR = { "scalar-16": scalar(4), "scalar-8": scalar(2), "scalar-32": scalar(8) };
const TILES_8 = { "tiles-8x8": tiles(8, 8), "tiles-8x4": tiles(8, 4) };
const TILES_16 = { "tiles-16x8": tiles(16, 8), "tiles-16x4": tiles(16, 4) };
const REGISTERS_8 = { "reg-8x8": tiles(8, 8, true) };
const REGISTERS_16 = { "reg-16x8": tiles(16, 8, true), "reg-16x4": tiles(16, 4, true) };
const TENSOR_FORMS = {
  "tensor-bytes-16x8": tensorTiles(16, 8, "planes_"),
  "tensor-bias-16x8": tensorTiles(16, 8, "biased_"),
  "tensor-reg-16x8": tensorTiles(16, 8, "registers_"),
  "tensor-16x8": tensorTiles(16, 8),
};
const TENSOR_16 = {
  ...TENSOR_FORMS,
  "tensor-bias-16x4": tensorTiles(16, 4, "biased_"),
  "tensor-16x4": tensorTiles(16, 4),
};

/**
 * The variants for each kind of work, by name. `defaultsOf` relies on their order. All decode variants give the
 * same bits. Prefill has one variant at every width.
 */
const MATMULS = {
  "rows-1-2": { ...SCALAR, "wide-16": scalar(2, true), "wide-32": scalar(4, true) },
  "rows-3-4": { ...SCALAR, "tiles-8x8": tiles(8, 8), ...REGISTERS_8, ...TENSOR_FORMS },
  "rows-5-8": { ...TILES_8, ...REGISTERS_8, ...TENSOR_16 },
  "rows-9-16": { ...TILES_16, "tiles-8x8": tiles(8, 8), ...REGISTERS_16, ...TENSOR_16 },
  "rows-17-64": {
    "tiles-24x4": tiles(24, 4),
    ...TILES_16,
    "reg-24x8": tiles(24, 8, true),
    "reg-16x8": REGISTERS_16["reg-16x8"],
    ...TENSOR_16,
    "tensor-32x4": tensorTiles(32, 4),
  },
  prefill: {
    "tiles-64": prefill(64),
    "tiles-32": prefill(32),
    "tiles-128": prefill(128),
    "tensor-64x4": tensorPrefill(64, 4),
    "tensor-128x4": tensorPrefill(128, 4),
    "tensor-128x8": tensorPrefill(128, 8),
  },
} satisfies Record<string, Record<string, Variant>>;

/** Prefill at `fast`. With `none`, it is as at `exact`. */
const INT8: Readonly<Record<string, Tiling | undefined>> = {
  none: undefined,
  "tensor-64x4": int8Prefill(4),
  "tensor-128x8": int8Prefill(8),
};

/** Decoding of three rows or more at `fast`. Fewer rows then round alike, on their own scalar variant. */
const INT8_DECODE: Readonly<Record<string, Variant | undefined>> = {
  none: undefined,
  "tensor-16x8": tensorTiles(16, 8, "int8_"),
  "tensor-16x4": tensorTiles(16, 4, "int8_"),
};

/** Queries in a threadgroup of prefill attention. */
const QUERIES: Readonly<Record<string, number>> = {
  "queries-16": 16,
  "queries-8": 8,
  "queries-24": 24,
  "tensor-64": SIZES.TENSOR_QUERIES,
};

/**
 * The most queries in a threadgroup of decode attention that packs rows. With 0, each row has its own. Tensor ops
 * round in their own way, and so run at every width.
 */
const PACKED: Readonly<Record<string, number>> = {
  rows: 0,
  "packed-16": 16,
  "packed-96": SIZES.WIDE_QUERIES,
  "tensor-96": SIZES.WIDE_QUERIES,
};

/** Whether a prompt's delta net runs in chunks on SIMD-group matrices, or row by row. */
const CHUNKED: Readonly<Record<string, boolean>> = { serial: false, chunks: true };

type DenseTiling = Omit<Tiling, "layout" | "int8">;
type DenseVariant = (rows: number, matrix: DenseMatrix) => DenseTiling;

/** On SIMD-group matrices, which are staged in threadgroup memory or, given `most` rows, built in registers. */
function denseTiles(most?: number): DenseVariant {
  return (all, { bits }) => {
    const rows = most ? fitted(all, most, TILE) : DENSE_SIDE;
    return {
      kernel: `dense${bits}_${most ? `registers_${rows}` : "tiles"}`,
      rows,
      outputs: DENSE_SIDE * (all <= SIZES.DENSE_SPLIT_ROWS ? 1 : DENSE_SIMDS),
      simds: DENSE_SIMDS,
    };
  };
}

/** BF16 is read in place, so no tile may pass the end of either operand. */
function tensorDense(most: number): DenseVariant {
  return (all, matrix) => {
    if (matrix.outputs % STRIP_ROWS !== 0) return denseTiles()(all, matrix);
    const rows = fitted(all, Math.min(most, all - (all % TILE)), TILE);
    return { kernel: `tensor_dense_${rows}`, rows, outputs: STRIP_ROWS, simds: 8 };
  };
}

const DENSE_TILES = { tiles: denseTiles(), "reg-24": denseTiles(24), "reg-16": denseTiles(16) };

/** A drafter's BF16 matmuls of eight rows or more. */
const DENSE: Readonly<Record<string, DenseVariant>> = {
  ...DENSE_TILES,
  "tensor-24": tensorDense(24),
  "tensor-16": tensorDense(16),
};

/** Likewise for 4-bit and 8-bit weights. */
const QUANTISED: Readonly<Record<string, DenseVariant>> = {
  ...DENSE_TILES,
  "tensor-16": (_, { bits }) => ({
    kernel: `tensor_quantised_${bits}`,
    rows: 16,
    outputs: STRIP_ROWS,
    simds: 8,
  }),
};

const VARIANTS = {
  ...MATMULS,
  int8: INT8,
  "int8-decode": INT8_DECODE,
  attention: QUERIES,
  verify: PACKED,
  delta: CHUNKED,
  dense: DENSE,
  quantised: QUANTISED,
};

export type Family = keyof typeof VARIANTS;
export type DecodeFamily = Exclude<keyof typeof MATMULS, "prefill">;
export type Choice = Readonly<Record<Family, string>>;

export const FAMILIES = Object.keys(VARIANTS) as readonly Family[];
export const MATMUL_FAMILIES = Object.keys(MATMULS) as readonly Family[];
export const INT8_FAMILIES: readonly Family[] = ["int8", "int8-decode"];
export const ATTENTION_FAMILIES: readonly Family[] = ["attention", "verify"];

/** The most rows of each decode family. */
const DECODE_ROWS: readonly [DecodeFamily, number][] = [
  ["rows-1-2", 2],
  ["rows-3-4", SIZES.MAX_SCALAR_ROWS],
  ["rows-5-8", TILE],
  ["rows-9-16", 2 * TILE],
  ["rows-17-64", MAX_DECODE_ROWS],
];

export function usesTensorOps(variant: string): boolean {
  return variant.startsWith("tensor-");
}

export function variantsOf(family: Family, tensorOps: boolean): string[] {
  const names = Object.keys(VARIANTS[family]);
  return names.filter((name) => tensorOps || !usesTensorOps(name));
}

/** What needs neither tensor ops nor the lane layout. */
export const PLAIN_CHOICE = Object.fromEntries(
  FAMILIES.map((family) => [family, variantsOf(family, false)[0]]),
) as Choice;

/**
 * The defaults of a kind of work, best first: a few forms on tensor ops, the best portable one, and the
 * plain one. Up to four rows, scalar arithmetic costs less than a SIMD-group matrix of eight.
 */
export function defaultsOf(family: Family, tensorOps: boolean): string[] {
  const names = variantsOf(family, tensorOps);
  const portable = names.filter((name) => /^(reg-|packed-96|chunks)/.test(name) && family !== "rows-3-4");
  const onTensorOps = names
    .filter(usesTensorOps)
    .slice(0, family.startsWith("rows-") ? Object.keys(TENSOR_FORMS).length : 2);
  return [...onTensorOps, ...portable.slice(0, 1), PLAIN_CHOICE[family]];
}

/** The kinds of work that have a choice. The others stay plain, which keeps int8 out of `exact`. */
export function familiesAt(precision: Precision): Family[] {
  return FAMILIES.filter((family) => !INT8_FAMILIES.includes(family) || precision === "fast");
}

export function defaultChoice(tensorOps: boolean, precision: Precision = "exact"): Choice {
  const defaults = familiesAt(precision).map((family) => [family, defaultsOf(family, tensorOps)[0]]);
  return { ...PLAIN_CHOICE, ...Object.fromEntries(defaults) };
}

export function tilingOf(choice: Choice, x: Rotated): Tiling {
  const { rows, phase } = x;
  const lossy = precisionOf(x, "fast") === "fast";
  const narrowest = DECODE_ROWS.find(([, most]) => rows <= most)?.[0] ?? "rows-17-64";
  const family = phase === "prefill" ? phase : narrowest;
  const variants: Record<string, Variant> = MATMULS[family];
  const exact = variants[choice[family]](rows);
  if (!lossy) return exact;
  if (family === "prefill") return INT8[choice.int8] ?? exact;
  const int8 = INT8_DECODE[choice["int8-decode"]];
  return int8 ? { ...(family === "rows-1-2" ? exact : int8(rows)), int8: true } : exact;
}

/** The scalars that tell a rotation how to store `x`. */
export function roundingOf(choice: Choice, x: Rotated): { layout: number; narrow: number } {
  const { layout, int8 = false } = tilingOf(choice, x);
  return { layout, narrow: Number(int8) };
}

export function queriesOf(choice: Choice): number {
  return QUERIES[choice.attention];
}

export function isChunked(choice: Choice): boolean {
  return CHUNKED[choice.delta];
}

/** `queries` are those of one sequence that share a KV head. */
export function packedQueriesOf(choice: Choice, queries: number): number {
  const narrow = PACKED["packed-16"];
  return queries <= narrow ? Math.min(narrow, PACKED[choice.verify]) : PACKED[choice.verify];
}

export function denseTilingOf(choice: Choice, all: number, matrix: DenseMatrix): DenseTiling {
  const { bits } = matrix;
  if (all >= TILE) return (bits === 16 ? DENSE[choice.dense] : QUANTISED[choice.quantised])(all, matrix);
  const rows = all === 1 ? 1 : SIZES.MAX_SCALAR_ROWS;
  return { kernel: `dense${bits}_rows_${rows}`, rows, outputs: 4 * DENSE_SIMDS, simds: DENSE_SIMDS };
}
