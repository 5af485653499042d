import { ATTENTION_HEAD, KV_BLOCK, KV_GROUP, type KvBits, kvBlockBytes } from "../ops.ts";
import { poolEntry } from "../reference/kv.ts";
import type { Phase } from "../tensor.ts";
import { type Case, concat, F16_ERROR, NO_ERROR, type Rig, segmentOf, sliceRows } from "./case.ts";

const SLOTS = 2;
const TEXT_ROWS = 160;

interface Shape {
  readonly heads: number;
  readonly kvHeads: number;
  readonly pairs: number;
  /** Tokens that are in both slots' caches at the start. */
  readonly cached: number;
  readonly bits: KvBits;
}

/** Rows `from` up to `to` of the text, which follows the cached tokens. */
interface Run {
  readonly slot: number;
  readonly from: number;
  readonly to: number;
  /** Stores keys and values, with no query heads. A pass is all of one kind. */
  readonly storeOnly?: boolean;
}

/** Attention over a pool whose blocks are shuffled, and whose unwritten entries are NaN. */
function attention(
  rig: Rig,
  { heads, kvHeads, pairs, cached, bits }: Shape,
  edit?: (text: Float32Array) => void,
) {
  const { random } = rig;
  const blocksPerSlot = Math.ceil((cached + TEXT_ROWS) / KV_BLOCK);
  const table = Int32Array.from({ length: SLOTS * blocksPerSlot }, (_, i) => i);
  for (let i = table.length - 1; i > 0; i--) {
    const other = random.below(i + 1);
    [table[i], table[other]] = [table[other], table[i]];
  }
  const pool = new Float16Array((table.length * kvBlockBytes(kvHeads, bits)) / 2).fill(Number.NaN);
  for (let index = 0; index < cached; index++) {
    for (let part = 0; part < 2 * kvHeads; part++) {
      const entry = random.normals(ATTENTION_HEAD, 0, 1.5);
      for (let slot = 0; slot < SLOTS; slot++) {
        const block = table[slot * blocksPerSlot + Math.floor(index / KV_BLOCK)];
        poolEntry(pool.buffer, bits, 2 * kvHeads * block + part, index % KV_BLOCK).store(entry);
      }
    }
  }
  const cache = { pool: rig.buffer(pool), bits, blockTable: rig.buffer(table), blocksPerSlot };
  const rope = rig.rope(pairs);
  const weights = {
    heads,
    kvHeads,
    rope,
    queryNorm: rig.norm(ATTENTION_HEAD),
    keyNorm: rig.norm(ATTENTION_HEAD),
  };
  const width = 2 * (heads + kvHeads) * ATTENTION_HEAD;
  const text = random.normals(TEXT_ROWS * width, 0, 2);
  edit?.(text);

  return (phase: Phase, ...runs: Run[]): Float32Array => {
    const segments = runs.map(({ slot, from, to }) => {
      const positions = Array.from({ length: to - from }, (_, i) => {
        return [262000 + from + i, from + i, (from + i) % 7] as const;
      });
      return segmentOf(to - from, { slot, start: cached + from, positions });
    });
    const step = rig.step(phase, segments);
    const qkv = concat(runs.map(({ from, to }) => sliceRows(text, width, from, to)));
    if (runs[0].storeOnly) {
      const rows = qkv.length / width;
      const stored = Array.from({ length: rows }, (_, r) =>
        sliceRows(qkv, width, r, r + 1).subarray(2 * heads * ATTENTION_HEAD),
      );
      return rig.evaluate({ rows, rowCount: step.rowCount }, (g, input) =>
        g.attention(step, input(concat(stored)), { ...weights, heads: 0 }, cache),
      );
    }
    return rig.evaluate({ rows: qkv.length / width, rowCount: step.rowCount }, (g, input) =>
      g.attention(step, input(qkv), weights, cache),
    );
  };
}

function named(bits: KvBits, name: string): Pick<Case, "name" | "kvBits"> {
  return { name: bits === 8 ? `8-bit KV: ${name}` : name, kvBits: bits };
}

function agreement(shape: Shape, prompt: number, large: boolean): Case {
  return {
    ...named(
      shape.bits,
      `attention, ${shape.heads} heads over ${shape.kvHeads}, ${shape.cached} tokens cached`,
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

function identity(bits: KvBits, phase: Phase, cached: number, cuts: readonly number[]): Case {
  return {
    ...named(bits, `${phase} attention after ${cached} tokens: a row is the same in any window`),
    large: cached > 100,
    pairs: (rig) => {
      const pass = attention(rig, { heads: 6, kvHeads: 1, pairs: 32, cached, bits });
      const pieces = cuts.map((to, i) => pass(phase, { slot: 0, from: cuts[i - 1] ?? 0, to }));
      return [[concat(pieces), pass(phase, { slot: 1, from: 0, to: cuts[cuts.length - 1] })]];
    },
  };
}

function cases(bits: KvBits): Case[] {
  return [
    agreement({ heads: 6, kvHeads: 1, pairs: 32, cached: 0, bits }, 20, false),
    agreement({ heads: 8, kvHeads: 2, pairs: 64, cached: 50, bits }, 90, true),
    agreement({ heads: 2, kvHeads: 2, pairs: 32, cached: 3, bits }, 70, true),
    agreement({ heads: 24, kvHeads: 4, pairs: 32, cached: 200, bits }, 12, true),
    agreement({ heads: 6, kvHeads: 1, pairs: 32, cached: 4500, bits }, 2, true),
    {
      ...named(bits, "attention that only stores leaves the same cache"),
      pairs: (rig) => {
        const pass = attention(rig, { heads: 6, kvHeads: 1, pairs: 32, cached: 0, bits });
        const [full, storing] = [false, true].map((storeOnly, slot) => {
          pass("prefill", { slot, from: 0, to: 5, storeOnly });
          pass("decode", { slot, from: 5, to: 8, storeOnly });
          return pass("decode", { slot, from: 8, to: 9 });
        });
        return [[storing, full]];
      },
    },
    identity(bits, "decode", 58, [1, 2, 5, 6, 7, 12]),
    identity(bits, "decode", 2030, [1, 17, 18, 19, 36, 64]),
    identity(bits, "prefill", 120, [1, 9, 50, 75]),
  ];
}

/** A row is one query, its gate, one key and one value. Row 0 sees only itself, so it gives back its value. */
const LONE: Shape = { heads: 1, kvHeads: 1, pairs: 32, cached: 0, bits: 8 };
const [KEY_AT, VALUE_AT] = [2 * ATTENTION_HEAD, 3 * ATTENTION_HEAD];
const PHASES = ["decode", "prefill"] as const;

const SCALE_CASES: readonly Case[] = [
  {
    ...named(8, "each run of a value has its own scale, which may be zero, small or large"),
    tolerance: F16_ERROR,
    run: (rig) => {
      const factors = [0, 1e-3, 1, 3000];
      const pass = attention(rig, LONE, (text) => {
        for (let i = 0; i < ATTENTION_HEAD; i++) text[VALUE_AT + i] *= factors[Math.floor(i / KV_GROUP)];
      });
      return PHASES.flatMap((phase, slot) => {
        const out = pass(phase, { slot, from: 0, to: 1 });
        return factors.map((_, group) => sliceRows(out, KV_GROUP, group, group + 1));
      });
    },
  },
  {
    ...named(8, "a NaN in a key or a value reaches the output"),
    tolerance: NO_ERROR,
    run: (rig) =>
      [KEY_AT + 200, VALUE_AT + 77].map((at) => {
        const pass = attention(rig, LONE, (text) => text.fill(Number.NaN, at, at + 1));
        return Float32Array.from(PHASES, (phase, slot) => {
          const second = pass(phase, { slot, from: 0, to: 2 }).subarray(ATTENTION_HEAD);
          return Number(second.some(Number.isNaN));
        });
      }),
  },
];

export const ATTENTION_CASES: readonly Case[] = [...cases(16), ...cases(8), ...SCALE_CASES];
