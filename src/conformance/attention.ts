import { ATTENTION_HEAD, KV_BLOCK, kvBlockBytes } from "../graph/ops.ts";
import type { Phase } from "../graph/tensor.ts";
import { type Case, concat, F16_ERROR, type Rig, rowsOf, segmentOf } from "./case.ts";

const SLOTS = 2;
const TEXT_ROWS = 160;

interface Shape {
  readonly heads: number;
  readonly kvHeads: number;
  readonly pairs: number;
  /** Tokens that are in both slots' caches at the start. */
  readonly cached: number;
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
function attention(rig: Rig, { heads, kvHeads, pairs, cached }: Shape) {
  const { random } = rig;
  const blocksPerSlot = Math.ceil((cached + TEXT_ROWS) / KV_BLOCK);
  const table = Int32Array.from({ length: SLOTS * blocksPerSlot }, (_, i) => i);
  for (let i = table.length - 1; i > 0; i--) {
    const other = random.below(i + 1);
    [table[i], table[other]] = [table[other], table[i]];
  }
  const pool = new Float16Array((table.length * kvBlockBytes(kvHeads)) / 2).fill(Number.NaN);
  for (let index = 0; index < cached; index++) {
    for (let part = 0; part < 2 * kvHeads; part++) {
      const entry = random.normals(ATTENTION_HEAD, 0, 1.5);
      for (let slot = 0; slot < SLOTS; slot++) {
        const block = table[slot * blocksPerSlot + Math.floor(index / KV_BLOCK)];
        pool.set(entry, ((2 * kvHeads * block + part) * KV_BLOCK + (index % KV_BLOCK)) * ATTENTION_HEAD);
      }
    }
  }
  const cache = { pool: rig.buffer(pool), blockTable: rig.buffer(table), blocksPerSlot };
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

  return (phase: Phase, ...runs: Run[]): Float32Array => {
    const segments = runs.map(({ slot, from, to }) => {
      const positions = Array.from({ length: to - from }, (_, i) => {
        return [262000 + from + i, from + i, (from + i) % 7] as const;
      });
      return segmentOf(to - from, { slot, start: cached + from, positions });
    });
    const step = rig.step(phase, segments);
    const mixed = concat(runs.map(({ from, to }) => rowsOf(text, width, from, to)));
    if (runs[0].storeOnly) {
      const rows = mixed.length / width;
      const stored = Array.from({ length: rows }, (_, r) =>
        rowsOf(mixed, width, r, r + 1).subarray(2 * heads * ATTENTION_HEAD),
      );
      return rig.evaluate({ rows, rowCount: step.rowCount }, (g, input) =>
        g.attention(step, input(concat(stored)), { ...weights, heads: 0 }, cache),
      );
    }
    return rig.evaluate({ rows: mixed.length / width, rowCount: step.rowCount }, (g, input) =>
      g.attention(step, input(mixed), weights, cache),
    );
  };
}

function agreement(shape: Shape, prompt: number, large: boolean): Case {
  return {
    name: `attention, ${shape.heads} heads over ${shape.kvHeads}, ${shape.cached} tokens cached`,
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

function identity(phase: Phase, cached: number, cuts: readonly number[]): Case {
  return {
    name: `${phase} attention after ${cached} tokens: a row is the same in any window`,
    large: cached > 100,
    pairs: (rig) => {
      const pass = attention(rig, { heads: 6, kvHeads: 1, pairs: 32, cached });
      const pieces = cuts.map((to, i) => pass(phase, { slot: 0, from: cuts[i - 1] ?? 0, to }));
      return [[concat(pieces), pass(phase, { slot: 1, from: 0, to: cuts[cuts.length - 1] })]];
    },
  };
}

export const ATTENTION_CASES: readonly Case[] = [
  agreement({ heads: 6, kvHeads: 1, pairs: 32, cached: 0 }, 20, false),
  agreement({ heads: 8, kvHeads: 2, pairs: 64, cached: 50 }, 90, true),
  agreement({ heads: 2, kvHeads: 2, pairs: 32, cached: 3 }, 70, true),
  agreement({ heads: 24, kvHeads: 4, pairs: 32, cached: 200 }, 12, true),
  agreement({ heads: 6, kvHeads: 1, pairs: 32, cached: 4500 }, 2, true),
  {
    name: "attention that only stores leaves the same cache",
    pairs: (rig) => {
      const pass = attention(rig, { heads: 6, kvHeads: 1, pairs: 32, cached: 0 });
      const [full, storing] = [false, true].map((storeOnly, slot) => {
        pass("prefill", { slot, from: 0, to: 5, storeOnly });
        pass("decode", { slot, from: 5, to: 8, storeOnly });
        return pass("decode", { slot, from: 8, to: 9 });
      });
      return [[storing, full]];
    },
  },
  identity("decode", 58, [1, 2, 5, 6, 7, 12]),
  identity("decode", 2030, [1, 17, 18, 19, 36, 64]),
  identity("prefill", 120, [1, 9, 50, 75]),
];
