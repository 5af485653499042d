// Checks of what only Metal has: a choice of variants, and launches that do two ops.

import {
  ACTIVATION_ERROR,
  type AttentionShape,
  BF16_ERROR,
  bf16,
  type Case,
  concat,
  F16_ERROR,
  type Rig,
  segmentOf,
  sliceRows,
} from "../../graph/conformance/case.ts";
import { DELTA_PREFILL_CASES } from "../../graph/conformance/delta-net.ts";
import { denseCase } from "../../graph/conformance/draft.ts";
import { projectionCase } from "../../graph/conformance/linear.ts";
import {
  type HadamardBlock,
  KV_BLOCK,
  KV_GROUP,
  type KvBits,
  kvBlockBytes,
  qkvWidth,
} from "../../graph/ops.ts";
import { hadamard } from "../../graph/reference/math.ts";
import type { Phase } from "../../graph/tensor.ts";
import { QWEN3_5_HEAD } from "../../weights/text-config.ts";
import { GROUP } from "../../weights/types.ts";
import { SIZES } from "./layout.ts";
import { type Choice, type DecodeFamily, type Family, PLAIN_CHOICE } from "./variants.ts";

const { DENSE_SPLIT_ROWS } = SIZES;

/** Two blocks in each strand, and outputs that end inside a second strip. */
const [INPUTS, OUTPUTS] = [2048, 70];

/** Each width that has a kernel of its own, and one that takes a second tile of rows. */
const WIDTHS: Readonly<Record<DecodeFamily, readonly number[]>> = {
  "rows-1-2": [1, 2],
  "rows-3-4": [3, 4],
  "rows-5-8": [8],
  "rows-9-16": [16],
  "rows-17-64": [24, 32, 40],
};

/** Runs `work` with the programs that it records lowered under `choice`, and the present one for the rest. */
export type Under = <T>(choice: Partial<Choice>, work: () => T) => T;

/**
 * Multiplies rows of one seeded input. The first row and the first output make the largest block sums that
 * can occur, with their low bits set, so that a tensor unit with narrow sums shows itself.
 */
function matmuls(rig: Rig, phase: Phase, rows: number): (begin: number, end: number) => Float32Array {
  const source = rig.ternary(OUTPUTS, INPUTS);
  source.codes.fill(rig.backend.weights === "trits" ? 0xaaaaaaaa : 0xffffffff, 0, INPUTS / 16);
  const matrix = rig.backend.loadMatrix({ stacked: [source] });
  rig.own(matrix.buffer);
  const rotation = { block: 1024, signs: rig.buffer(new Float32Array(INPUTS).fill(1)) } as const;
  const x = rig.random.normals(rows * INPUTS);
  x.set(
    hadamard(
      Float32Array.from({ length: INPUTS }, (_, i) => (i % 16 === 2 ? (i % 97) / 1000 : 1)),
      rotation.block,
    ),
  );
  return (begin, end) =>
    rig.evaluate({ rows: end - begin }, (g, input) =>
      g.matmul(g.rotate(input(sliceRows(x, INPUTS, begin, end)), rotation, phase), matrix),
    );
}

function sameAsScalar(widths: readonly number[], under: Under): Case {
  return {
    name: `a matmul of ${widths.join(" or ")} rows has the one-row kernel's bits`,
    pairs: (rig) => {
      const rows = Math.max(...widths);
      const multiply = matmuls(rig, "decode", rows);
      const alone = under({ "rows-1-2": PLAIN_CHOICE["rows-1-2"] }, () =>
        concat(Array.from({ length: rows }, (_, row) => multiply(row, row + 1))),
      );
      return widths.map((width) => [multiply(0, width), sliceRows(alone, OUTPUTS, 0, width)]);
    },
  };
}

const DIVIDED_PREFILL: Case = {
  name: "a prefill matmul is the same however its rows are divided",
  pairs: (rig) => {
    const multiply = matmuls(rig, "prefill", 131);
    return [[concat([multiply(0, 21), multiply(21, 131)]), multiply(0, 131)]];
  },
};

const PREFILL_CHECKS: readonly Case[] = [
  projectionCase({ phase: "prefill", rows: 70, inputs: 1024, outputs: [36, 36], epilogue: "gateUp" }),
  DIVIDED_PREFILL,
];

/** Int8 loses nothing of these activations, so `fast` earns no wider tolerance. */
function int8Check(phase: Phase, rows: number): Case {
  return {
    name: `a ${phase} matmul of activations that int8 can hold`,
    tolerance: { exact: ACTIVATION_ERROR.exact, fast: ACTIVATION_ERROR.exact },
    run: (rig) => {
      const inputs = 1024;
      const matrix = rig.backend.loadMatrix({ gate: rig.ternary(18, inputs), up: rig.ternary(18, inputs) });
      rig.own(matrix.buffer);
      const rotation = { block: 1024, signs: rig.buffer(new Float32Array(inputs).fill(1)) } as const;
      const scales = rig.random.normals((rows * inputs) / GROUP, 0, 0.02);
      const rotated = Float32Array.from(
        { length: rows * inputs },
        (_, i) => (i % GROUP === 5 ? 127 : rig.random.below(255) - 127) * scales[Math.floor(i / GROUP)],
      );
      const x = hadamard(rotated, rotation.block);
      return [rig.evaluate({ rows }, (g, input) => g.matmul(g.rotate(input(x), rotation, phase), matrix))];
    },
  };
}

const DENSE_CHECK: Case = {
  name: "BF16 dense matmuls of 8 to 41 rows",
  tolerance: BF16_ERROR,
  run: (rig) => {
    const [inputs, outputs] = [640, 128];
    const data = rig.buffer(bf16(rig.random.normals(outputs * inputs)));
    return [8, 16, 17, 41].map((rows) => {
      const gateUp = rows === 17;
      const [x, residual] = [inputs, outputs].map((width) => rig.random.normals(rows * width));
      return rig.evaluate({ rows }, (g, input) =>
        g.denseMatmul(
          input(x),
          { data, outputs, inputs, bits: 16, gateUp },
          gateUp ? undefined : input(residual),
        ),
      );
    });
  },
};

/** Each tile of rows in both formats, with more groups of inputs than SIMD-groups to share them, and fewer. */
const QUANTISED_CHECKS: readonly Case[] = [
  denseCase(4, 17, 384, 70, "gateUp"),
  denseCase(8, 8, 128, 33, "residual"),
  denseCase(8, 16, 384, 32),
  denseCase(4, 8, 128, 32),
  denseCase(4, 11, 128, 32),
  denseCase(8, DENSE_SPLIT_ROWS + 3, 128, 36),
];

function randomPool(rig: Rig, blocks: number, shape: AttentionShape, bits: KvBits): Float16Array {
  const pool = new Float16Array(rig.random.normals((blocks * kvBlockBytes(shape, bits)) / 2));
  if (bits === 16) return pool;
  // Any bytes are codes, but scales must be small.
  const [codes, scales] = [(KV_BLOCK * shape.headDim * bits) / 16, (KV_BLOCK * shape.headDim) / KV_GROUP];
  return pool.map((value, i) => (i % (codes + scales) < codes ? value : Math.abs(value) / 64));
}

/** What attention needs for one sequence whose cache already holds `tokens` random entries. */
export function cachedAttention(rig: Rig, shape: AttentionShape, tokens: number, bits: KvBits = 16) {
  const blocksPerSlot = Math.ceil(tokens / KV_BLOCK);
  const entries = randomPool(rig, blocksPerSlot, shape, bits);
  const blockTable = rig.buffer(Int32Array.from({ length: blocksPerSlot }, (_, i) => i));
  const weights = rig.attention(shape);
  return {
    cache: { pool: rig.buffer(entries), blockTable, blocksPerSlot, bits },
    weights,
    width: qkvWidth(weights),
  };
}

/** The rows cross into another block, and packed with their heads they take a second threadgroup. */
const PROMPT = { start: 50, rows: 29, heads: 3 };

/** Attends with some rows of one seeded prompt. */
function prompts(
  rig: Rig,
  phase: Phase,
  bits: KvBits,
  headDim: number,
): (from?: number, to?: number) => Float32Array {
  const { start, rows, heads } = PROMPT;
  const { cache, weights, width } = cachedAttention(rig, { heads, kvHeads: 1, headDim }, start + rows, bits);
  const qkv = rig.random.normals(rows * width);
  return (from = 0, to = rows) => {
    const step = rig.step(phase, [segmentOf(to - from, { start: start + from })]);
    return rig.evaluate({ rows: to - from, rowCount: step.rowCount }, (g, input) =>
      g.attention(step, input(sliceRows(qkv, width, from, to)), weights, cache),
    );
  };
}

/** Tensor ops round in their own way, so there are no default bits to compare with. */
function rightAttention(phase: Phase, bits: KvBits, headDim: number): Case {
  return {
    name: `${phase} attention of three heads that share their keys`,
    tolerance: F16_ERROR,
    run: (rig) => [prompts(rig, phase, bits, headDim)(0, phase === "decode" ? 16 : undefined)],
  };
}

function dividedPrompt(bits: KvBits, headDim: number): Case {
  return {
    name: "prefill attention is the same however its rows are divided",
    pairs: (rig) => {
      const attend = prompts(rig, "prefill", bits, headDim);
      return [[concat([attend(0, 7), attend(7)]), attend()]];
    },
  };
}

/** The rows cross into another block and split, a tile ends within a row, and the last has few queries. */
function sameVerify(bits: KvBits, headDim: number): Case {
  return {
    name: "attention of a verify batch has the bits of one row at a time",
    pairs: (rig) => {
      const [start, rows] = [59, 9];
      const { cache, weights, width } = cachedAttention(
        rig,
        { heads: 6, kvHeads: 2, headDim },
        start + rows,
        bits,
      );
      const qkv = rig.random.normals(rows * width);
      const attend = (from: number, to: number): Float32Array => {
        const step = rig.step("decode", [segmentOf(to - from, { start: start + from })]);
        return rig.evaluate({ rows: to - from, rowCount: step.rowCount }, (g, input) =>
          g.attention(step, input(sliceRows(qkv, width, from, to)), weights, cache),
        );
      };
      const alone = concat(Array.from({ length: rows }, (_, row) => attend(row, row + 1)));
      // The rig adds an empty segment, so two rows run unpacked, as single rows of a batch do. Three take the
      // narrow kernel.
      return [2, 3, rows].map((count) => [attend(0, count), sliceRows(alone, 6 * headDim, 0, count)]);
    },
  };
}

/** What the back end's present variant of `family` must pass. */
export function variantChecks(
  family: Family,
  under: Under,
  kvBits: KvBits = 16,
  headDim = QWEN3_5_HEAD,
): readonly Case[] {
  if (family === "prefill") return PREFILL_CHECKS;
  if (family === "verify") return [rightAttention("decode", kvBits, headDim), sameVerify(kvBits, headDim)];
  if (family === "int8") return [int8Check("prefill", 35), DIVIDED_PREFILL];
  if (family === "int8-decode") return [int8Check("decode", 19), sameAsScalar([3, 24], under)];
  if (family === "delta") return DELTA_PREFILL_CASES;
  if (family === "quantised") return QUANTISED_CHECKS;
  if (family === "dense") return [DENSE_CHECK, denseCase(16, DENSE_SPLIT_ROWS + 3, 128, 36)];
  if (family === "attention")
    return [rightAttention("prefill", kvBits, headDim), dividedPrompt(kvBits, headDim)];
  return [sameAsScalar(WIDTHS[family], under)];
}

function fusedMerge(rows: number, bits: KvBits, block: HadamardBlock, headDim: number): Case {
  return {
    name: `attention of ${rows} rows over ${bits}-bit KV gives the same bits when its merge also rotates by ${block}`,
    kvBits: bits,
    pairs: (rig) => {
      const [heads, start] = [Math.max(8, 1024 / headDim), 62];
      const { cache, weights, width } = cachedAttention(
        rig,
        { heads, kvHeads: 2, headDim },
        start + rows,
        bits,
      );
      const step = rig.step("decode", [segmentOf(rows, { start })]);
      const qkv = rig.random.normals(rows * width);
      const rotation = rig.rotation(heads * headDim, block);
      const matrix = rig.backend.loadMatrix({ stacked: [rig.ternary(16, heads * headDim)] });
      rig.own(matrix.buffer);
      const [fused, apart] = [false, true].map((copied) =>
        rig.evaluate({ rows, rowCount: step.rowCount }, (g, input) => {
          const out = g.attention(step, input(qkv), weights, cache);
          return g.matmul(g.rotate(copied ? g.concat([out]) : out, rotation, "decode"), matrix);
        }),
      );
      return [[fused, apart]];
    },
  };
}

export const FUSED_PROJECTION: Case = {
  name: "a dense matmul of 7 rows gives the same bits when it shares the rotation's launch",
  pairs: (rig) => {
    const [rows, inputs] = [7, 1024];
    const norm = rig.norm(inputs);
    const rotation = rig.rotation(inputs);
    const weights = rig.buffer(rig.random.normals(6 * inputs));
    const x = rig.random.normals(rows * inputs);
    const [fused, apart] = [true, false].map((beside) =>
      rig.evaluate({ rows }, (g, input) => {
        const h = input(x);
        if (beside) g.rotate(h, rotation, "decode", { kind: "norm", norm });
        return g.normProject(h, norm, weights);
      }),
    );
    return [[fused, apart]];
  },
};

export function fusedMerges(bits: KvBits, headDim = QWEN3_5_HEAD): Case[] {
  return [
    fusedMerge(1, bits, 1024, headDim),
    fusedMerge(5, bits, 512, headDim),
    fusedMerge(1, bits, 1, headDim),
  ];
}

export function fusionChecks(...caches: KvBits[]): readonly Case[] {
  return [...caches.flatMap((bits) => fusedMerges(bits)), FUSED_PROJECTION];
}
