// Shapes that the Metal kernels have code for, and that the shared suite does not reach.

import {
  ACTIVATION_ERROR,
  F16_ERROR,
  F32_ERROR,
  integerColumn,
  NO_ERROR,
  segmentOf,
} from "../../src/graph/conformance/case.ts";
import { WINDOW_HEAD } from "../../src/graph/draft-ops.ts";
import { KV_BITS, kvBlockBytes, qkvWidth } from "../../src/graph/ops.ts";
import { encodeSampleRecords, GREEDY, SAMPLED } from "../../src/graph/sampling.ts";
import { encodeStep, stepIn } from "../../src/graph/step.ts";

function unbucketed(phase, rows) {
  return {
    name: `${phase} matmul of ${rows} rows that no bucket pads`,
    tolerance: ACTIVATION_ERROR,
    run: (rig) => {
      const matrix = rig.backend.loadMatrix({ stacked: [rig.ternary(33, 1024)] });
      rig.own(matrix.buffer);
      const rotation = rig.rotation(1024);
      const x = rig.random.normals(rows * 1024);
      return [rig.evaluate({ rows }, (g, input) => g.matmul(g.rotate(input(x), rotation, phase), matrix))];
    },
  };
}

function twoSequences(phase, heads, lengths, bits) {
  return {
    name: `${phase} attention of two sequences at once, ${heads} heads over 1, ${bits}-bit KV`,
    tolerance: F16_ERROR,
    run: (rig) => {
      const weights = rig.attention({ heads, kvHeads: 1, headDim: 256, pairs: 1 });
      const pool = rig.buffer(new Float16Array(kvBlockBytes(weights, bits)).fill(Number.NaN));
      const cache = { pool, blockTable: rig.buffer(Int32Array.of(1, 0)), blocksPerSlot: 1, bits };
      const rows = lengths[0] + lengths[1];
      const shape = { phase, rowCount: rig.backend.bucket(rows, phase), segmentCount: 2 };
      const segments = lengths.map((length, slot) => segmentOf(length, { slot }));
      const step = stepIn({ buffer: rig.buffer(encodeStep(shape, segments)), offset: 0 }, shape);
      const qkv = rig.random.normals(rows * qkvWidth(weights));
      return [rig.evaluate({ rows, ...shape }, (g, input) => g.attention(step, input(qkv), weights, cache))];
    },
  };
}

/** Metal rounds neither x nor W, so it is held to F32. */
function dense(rows, outputs, gateUp) {
  return {
    name: `dense matmul of ${rows} rows and ${outputs} ${gateUp ? "gateUp" : "single"} outputs`,
    tolerance: F32_ERROR,
    run: (rig) => {
      const inputs = 640;
      const halves = new Uint16Array(rig.random.normals(outputs * inputs).buffer).filter((_, i) => i % 2);
      const matrix = { data: rig.buffer(halves), outputs, inputs, bits: 16, gateUp };
      const x = rig.random.normals(rows * inputs);
      return [rig.evaluate({ rows }, (g, input) => g.denseMatmul(input(x), matrix))];
    },
  };
}

const FULL_RING = {
  name: "window attention of the widest block in the smallest ring, with NaN just before the window",
  tolerance: F16_ERROR,
  run: (rig) => {
    const [window, capacity] = [64, 128];
    const ring = rig.buffer(new Float16Array(2 * capacity * WINDOW_HEAD).fill(Number.NaN));
    const weights = rig.attention({ heads: 2, kvHeads: 1, headDim: WINDOW_HEAD, gated: false, pairs: 64 });
    const pass = (heads, start, rows) => {
      const step = rig.step("decode", [segmentOf(rows, { start })]);
      const qkv = rig.random.normals(rows * (heads + 2) * WINDOW_HEAD);
      return rig.evaluate({ rows, rowCount: step.rowCount }, (g, input) =>
        g.windowAttention(step, input(qkv), { ...weights, heads }, { ring, capacity, window }),
      );
    };
    pass(0, 106, 63);
    return [pass(2, 169, 2), pass(2, 169, 64)];
  },
};

const NARROW_FILTERS = {
  name: "sample over several slices: a top-k of ties below zero, and a top-p that rejects most draws",
  tolerance: NO_ERROR,
  run: (rig) => {
    const width = 20000;
    const logits = rig.random.normals(width, -20, 1).map((logit) => Math.round(16 * logit) / 16);
    const records = [
      { topK: 1 },
      { topK: 1000 },
      { topK: width - 1 },
      { topP: 0.01 },
      { topK: 300, topP: 0.05 },
    ]
      .flatMap((filter) => [filter, filter])
      .map((filter) => {
        const keys = { key0: rig.random.uint32(), key1: rig.random.uint32() };
        return { ...GREEDY, temperature: 3, ...filter, ...keys };
      });
    const rows = records.length;
    const none = rig.integers([0]);
    const inputs = {
      records: rig.integers([...encodeSampleRecords(records)]),
      tokens: none,
      counts: none.buffer,
    };
    const x = Float32Array.from({ length: rows * width }, (_, i) => logits[i % width]);
    return [
      integerColumn(
        rig.evaluate({ rows }, (g, input) => g.sample(input(x), inputs)),
        SAMPLED.width,
        0,
      ),
    ];
  },
};

export const EDGE_CASES = [
  unbucketed("decode", 5),
  unbucketed("decode", 13),
  unbucketed("prefill", 35),
  ...KV_BITS.flatMap((bits) => [
    twoSequences("decode", 11, [2, 3], bits),
    twoSequences("prefill", 2, [19, 5], bits),
  ]),
  dense(7, 19, false),
  dense(9, 34, true),
  dense(33, 33, false),
  dense(65, 134, true),
  FULL_RING,
  NARROW_FILTERS,
];
