import type { HostArray } from "../backend.ts";
import {
  ATTENTION_HEADS,
  type AttentionWeights,
  KV_BLOCK,
  KV_GROUP,
  type KvBits,
  kvBlockBytes,
  qkvWidth,
} from "../ops.ts";
import { poolEntry } from "../reference/kv.ts";
import { hadamard } from "../reference/math.ts";
import type { DeviceBuffer, Phase } from "../tensor.ts";
import {
  type AttentionShape,
  type Case,
  concat,
  F16_ERROR,
  NO_ERROR,
  type Rig,
  segmentOf,
  sliceRows,
} from "./case.ts";

const SLOTS = 2;
const TEXT_ROWS = 160;

/** The attention of each family of models, with fewer heads. */
const QWEN3_5 = { heads: 6, kvHeads: 1, headDim: 256 };
const LLAMA = { heads: 3, kvHeads: 1, headDim: 64, gated: false, normed: false };
const QWEN3 = { heads: 4, kvHeads: 2, headDim: 128, gated: false, pairs: 64, ropeScale: 1.14 };

interface Shape extends AttentionShape {
  readonly causal?: boolean;
  /** Tokens that are in both slots' caches at the start. */
  readonly cached: number;
  readonly bits: KvBits;
}

/** Rows `from` up to `to` of the text, which follows the cached tokens. */
interface Run {
  readonly slot: number;
  readonly from: number;
  readonly to: number;
  /** Stores keys and values, with no query heads. A forward is all of one kind. */
  readonly storeOnly?: boolean;
}

function positionsOf(row: number): readonly [number, number, number] {
  return [262000 + row, row, row % 7];
}

/**
 * Rewrites the keys and values of `text` so that each lies near a 4-bit code once it is normed, turned and
 * transformed. Otherwise a device's last bit could tip a rounding, and move an entry by a whole step.
 */
function avoidTies({ backend, random }: Rig, weights: AttentionWeights, text: Float32Array): void {
  const { kvHeads, headDim, keyNorm, rope } = weights;
  const read = <T extends HostArray>(buffer: DeviceBuffer, into: T): T =>
    backend.read({ buffer, offset: 0 }, into);
  const gain = keyNorm && read(keyNorm.gain, new Float32Array(headDim));
  const frequencies = read(rope.frequencies, new Float32Array(rope.pairs));
  const axes = read(rope.axes, new Int32Array(rope.pairs));
  const nearCodes = (): Float32Array => {
    const x = new Float32Array(headDim);
    for (let first = 0; first < headDim; first += KV_GROUP) {
      const scale = random.signs(1)[0] * random.uniform(0.1, 0.4);
      for (let i = 0; i < KV_GROUP; i++)
        x[first + i] = scale * (random.below(15) - 7 + random.uniform(-0.4, 0.4));
      // This rounds past the highest code, and must not wrap.
      x[first + random.below(KV_GROUP)] = 7.8 * scale;
      x[first + random.below(KV_GROUP)] = -8 * scale;
    }
    return x;
  };
  for (let row = 0; row < TEXT_ROWS; row++) {
    const end = (row + 1) * qkvWidth(weights);
    for (let m = 1; m <= kvHeads; m++) {
      const key = hadamard(nearCodes(), headDim);
      for (let i = 0; i < rope.pairs; i++) {
        const angle = Math.fround(positionsOf(row)[axes[i]] * frequencies[i]);
        const [cos, sin] = [Math.cos(angle) / rope.scale, Math.sin(angle) / rope.scale];
        const [a, b] = [key[i], key[i + rope.pairs]];
        [key[i], key[i + rope.pairs]] = [a * cos + b * sin, b * cos - a * sin];
      }
      text.set(gain ? key.map((x, i) => x / gain[i]) : key, end - (kvHeads + m) * headDim);
      text.set(nearCodes(), end - m * headDim);
    }
  }
}

/** Attention over a pool whose blocks are shuffled, and whose unwritten entries are NaN. */
function attention(rig: Rig, shape: Shape, edit?: (text: Float32Array) => void) {
  const { kvHeads, headDim, cached, bits, causal } = shape;
  const { random } = rig;
  const blocksPerSlot = Math.ceil((cached + TEXT_ROWS) / KV_BLOCK);
  const table = Int32Array.from({ length: SLOTS * blocksPerSlot }, (_, i) => i);
  for (let i = table.length - 1; i > 0; i--) {
    const other = random.below(i + 1);
    [table[i], table[other]] = [table[other], table[i]];
  }
  const pool = new Float16Array((table.length * kvBlockBytes(shape, bits)) / 2).fill(Number.NaN);
  for (let index = 0; index < cached; index++) {
    for (let part = 0; part < 2 * kvHeads; part++) {
      const entry = random.normals(headDim, 0, 1.5);
      for (let slot = 0; slot < SLOTS; slot++) {
        const block = table[slot * blocksPerSlot + Math.floor(index / KV_BLOCK)];
        poolEntry(pool.buffer, headDim, bits, 2 * kvHeads * block + part, index % KV_BLOCK).store(entry);
      }
    }
  }
  const cache = { pool: rig.buffer(pool), bits, blockTable: rig.buffer(table), blocksPerSlot };
  const weights = rig.attention(shape);
  const width = qkvWidth(weights);
  // Without QK-norm, nothing else keeps the scores at the size that trained models give.
  const text = random.normals(TEXT_ROWS * width, 0, weights.keyNorm ? 2 : 1);
  if (bits === 4) avoidTies(rig, weights, text);
  edit?.(text);

  return (phase: Phase, ...runs: Run[]): Float32Array => {
    const segments = runs.map(({ slot, from, to }) => {
      const positions = Array.from({ length: to - from }, (_, i) => positionsOf(from + i));
      return segmentOf(to - from, { slot, start: cached + from, positions });
    });
    const step = rig.step(phase, segments);
    const qkv = concat(runs.map(({ from, to }) => sliceRows(text, width, from, to)));
    if (runs[0].storeOnly) {
      const rows = qkv.length / width;
      const stored = Array.from({ length: rows }, (_, r) =>
        sliceRows(qkv, width, r, r + 1).subarray(-2 * kvHeads * headDim),
      );
      return rig.evaluate({ rows, rowCount: step.rowCount }, (g, input) =>
        g.attention(step, input(concat(stored)), { ...weights, heads: 0 }, cache),
      );
    }
    return rig.evaluate({ rows: qkv.length / width, rowCount: step.rowCount }, (g, input) =>
      g.attention(step, input(qkv), weights, cache, { causal }),
    );
  };
}

function named(
  { bits, headDim }: Pick<Shape, "bits" | "headDim">,
  name: string,
): Pick<Case, "name" | "kvBits" | "headDim"> {
  return {
    name: `${bits === 16 ? "" : `${bits}-bit KV: `}${name}, head size ${headDim}`,
    kvBits: bits,
    headDim,
  };
}

function agreement(shape: Shape, prompt: number, large: boolean): Case {
  const traits = `${shape.gated === false ? ", no gate" : ""}${shape.normed === false ? ", no QK-norm" : ""}`;
  return {
    ...named(
      shape,
      `attention, ${shape.heads} heads over ${shape.kvHeads}${traits}, ${shape.cached} tokens cached`,
    ),
    large,
    tolerance: F16_ERROR,
    run: (rig) => {
      const pass = attention(rig, shape);
      return [
        pass("prefill", { slot: 1, from: 0, to: prompt }),
        pass("prefill", { slot: 1, from: prompt, to: prompt + 3 }),
        pass("decode", { slot: 0, from: 0, to: 1 }),
        pass("decode", { slot: 1, from: prompt + 1, to: prompt + 14 }, { slot: 0, from: 1, to: 3 }),
      ];
    },
  };
}

function identity(shape: Shape, phase: Phase, cuts: readonly number[], large: boolean): Case {
  return {
    ...named(shape, `${phase} attention after ${shape.cached} tokens: a row is the same in any verify batch`),
    large,
    pairs: (rig) => {
      const pass = attention(rig, shape);
      const pieces = cuts.map((to, i) => pass(phase, { slot: 0, from: cuts[i - 1] ?? 0, to }));
      return [[concat(pieces), pass(phase, { slot: 1, from: 0, to: cuts[cuts.length - 1] })]];
    },
  };
}

/** Rows of a text that is already stored go again as sequences of their own, the last of them three rows long. */
export function manySequences(shape: Shape): Case {
  return {
    ...named(shape, `decode attention after ${shape.cached} tokens: a row is the same among 70 sequences`),
    large: true,
    pairs: (rig) => {
      const pass = attention(rig, shape);
      const whole = [36, 72].map((to) => pass("decode", { slot: 0, from: to - 36, to }));
      const runs = Array.from({ length: 70 }, (_, i) => ({ slot: 0, from: i, to: i < 69 ? i + 1 : 72 }));
      return [[pass("decode", ...runs), concat(whole)]];
    },
  };
}

/** Slot 0 has the first rows of the text, and slot 1 those after them. */
function sharedPrefill(shape: Shape, first: number, second: number, large: boolean): Case {
  return {
    ...named(shape, `prefill attention: prompts of ${first} and ${second} rows in one pass are as if alone`),
    large,
    pairs: (rig) => {
      const pass = attention(rig, shape);
      pass("prefill", { slot: 1, from: 0, to: first, storeOnly: true });
      const runs = [
        { slot: 0, from: 0, to: first },
        { slot: 1, from: first, to: first + second },
      ];
      return [[pass("prefill", ...runs), concat(runs.map((run) => pass("prefill", run)))]];
    },
  };
}

function storeOnly(shape: Shape): Case {
  return {
    ...named(shape, "attention that only stores leaves the same cache"),
    pairs: (rig) => {
      const pass = attention(rig, shape);
      const [full, storing] = [false, true].map((storeOnly, slot) => {
        pass("prefill", { slot, from: 0, to: 5, storeOnly });
        pass("decode", { slot, from: 5, to: 8, storeOnly });
        return pass("decode", { slot, from: 8, to: 9 });
      });
      return [[storing, full]];
    },
  };
}

/** The first block of rows ends in a later block of the cache than it begins in. */
function bidirectional(shape: Shape): Case {
  return {
    ...named(shape, "attention that sees its whole segment"),
    large: true,
    tolerance: F16_ERROR,
    run: (rig) => {
      const pass = attention(rig, { ...shape, causal: false });
      return [pass("decode", { slot: 1, from: 0, to: 17 }, { slot: 0, from: 0, to: 2 })];
    },
  };
}

/** Every head size, with and without the gate and QK-norm, at GQA ratios that differ from case to case. */
function combinations(bits: KvBits): Case[] {
  const traits = [
    { heads: 2, kvHeads: 2, gated: false, normed: false },
    { heads: 5, kvHeads: 1, gated: false, normed: true },
    { heads: 4, kvHeads: 2, gated: true, normed: false },
    { heads: 9, kvHeads: 1, gated: true, normed: true },
  ];
  return ATTENTION_HEADS.flatMap((headDim) =>
    traits.map((shape) => {
      const pairs = headDim / (shape.gated ? 4 : 2);
      return agreement({ ...shape, headDim, pairs, ropeScale: 1.1, cached: 55, bits }, 11, true);
    }),
  );
}

function cases(bits: KvBits): Case[] {
  return [
    ...[QWEN3_5, LLAMA, QWEN3].flatMap((family) => {
      const after = (cached: number): Shape => ({ ...family, cached, bits });
      return [
        agreement(after(0), 20, false),
        agreement(after(family !== QWEN3_5 ? 2100 : 4500), 2, true),
        storeOnly(after(0)),
        identity(after(58), "decode", [1, 2, 5, 6, 7, 12], false),
        identity(after(2030), "decode", [1, 17, 18, 19, 36, 64], true),
        identity(after(120), "prefill", [1, 9, 50, 75], true),
        sharedPrefill(after(0), 3, 2, false),
        sharedPrefill(after(50), 45, 70, true),
      ];
    }),
    agreement({ ...QWEN3_5, heads: 8, kvHeads: 2, pairs: 64, cached: 50, bits }, 90, true),
    agreement({ ...QWEN3_5, heads: 2, kvHeads: 2, cached: 3, bits }, 70, true),
    agreement({ ...QWEN3_5, heads: 24, kvHeads: 4, cached: 200, bits }, 12, true),
    agreement({ ...LLAMA, heads: 9, kvHeads: 3, cached: 3, bits }, 140, true),
    agreement({ ...QWEN3, heads: 8, cached: 50, bits }, 90, true),
    bidirectional({ ...QWEN3, cached: 55, bits }),
    ...combinations(bits),
  ];
}

/** A row is one query, its gate, one key and one value. Row 0 sees only itself, so it gives back its value. */
const LONE = { ...QWEN3_5, heads: 1, cached: 0 };
const VALUE_AT = 3 * LONE.headDim;
const PHASES = ["decode", "prefill"] as const;

function scaleCases(bits: KvBits, heads: readonly number[]): Case[] {
  return [
    {
      ...named({ ...LONE, bits }, "each run of a value has its own scale, which may be zero, small or large"),
      tolerance: F16_ERROR,
      run: (rig) => {
        const factors = [0, 1e-3, 1, 3000];
        const pass = attention(rig, { ...LONE, bits }, (text) => {
          for (let i = 0; i < LONE.headDim; i++) text[VALUE_AT + i] *= factors[Math.floor(i / KV_GROUP)];
        });
        return PHASES.flatMap((phase, slot) => {
          const out = pass(phase, { slot, from: 0, to: 1 });
          return factors.map((_, group) => sliceRows(out, KV_GROUP, group, group + 1));
        });
      },
    },
    ...heads.map((headDim): Case => {
      const shape = { ...LONE, headDim, bits };
      return {
        ...named(shape, "a NaN in a key or a value reaches the output"),
        tolerance: NO_ERROR,
        run: (rig) =>
          [3 * headDim - 56, 3 * headDim + 13].map((at) => {
            const pass = attention(rig, shape, (text) => text.fill(Number.NaN, at, at + 1));
            return Float32Array.from(PHASES, (phase, slot) => {
              const second = pass(phase, { slot, from: 0, to: 2 }).subarray(headDim);
              return Number(second.some(Number.isNaN));
            });
          }),
      };
    }),
  ];
}

/** These kernels differ from the 8-bit ones only in how they store and widen, so few cases reach all that is new. */
const FOUR_BIT_CASES: readonly Case[] = [
  ...[QWEN3_5, LLAMA, QWEN3].flatMap((family) => [
    agreement({ ...family, cached: 60, bits: 4 }, 6, false),
    identity({ ...family, cached: 62, bits: 4 }, "decode", [1, 3, 5], false),
  ]),
  agreement({ ...QWEN3_5, heads: 2, kvHeads: 2, cached: 200, bits: 4 }, 30, true),
  ...scaleCases(4, [QWEN3_5.headDim]),
];

export const ATTENTION_CASES: readonly Case[] = [
  ...cases(16),
  ...cases(8),
  ...scaleCases(8, ATTENTION_HEADS),
  ...FOUR_BIT_CASES,
];
