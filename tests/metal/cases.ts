// Shapes that the Metal kernels have code for, and that the shared suite does not reach.

import { ACTIVATION_ERROR, F16_ERROR, segmentOf } from "../../src/conformance/case.ts";
import { ATTENTION_HEAD, kvBlockBytes } from "../../src/graph/ops.ts";
import { encodeStep, stepIn } from "../../src/graph/step.ts";

function unbucketed(phase, rows) {
  return {
    name: `${phase} product of ${rows} rows that no bucket pads`,
    tolerance: ACTIVATION_ERROR,
    run: (rig) => {
      const matrix = rig.backend.loadMatrix({ stacked: [rig.ternary(33, 1024)] });
      rig.own(matrix.buffer);
      const signs = rig.buffer(rig.random.signs(1024));
      const x = rig.random.normals(rows * 1024);
      return [rig.evaluate({ rows }, (g, input) => g.product(g.rotate(input(x), signs, phase), matrix))];
    },
  };
}

function twoSequences(phase, heads, lengths) {
  return {
    name: `${phase} attention of two sequences at once, ${heads} heads over 1`,
    tolerance: F16_ERROR,
    run: (rig) => {
      const pool = rig.buffer(new Float16Array(kvBlockBytes(1)).fill(Number.NaN));
      const cache = { pool, blockTable: rig.buffer(Int32Array.of(1, 0)), blocksPerSlot: 1 };
      const rope = {
        pairs: 1,
        frequencies: rig.buffer(Float32Array.of(1)),
        axes: rig.buffer(Int32Array.of(0)),
      };
      const [queryNorm, keyNorm] = [rig.norm(ATTENTION_HEAD), rig.norm(ATTENTION_HEAD)];
      const rows = lengths[0] + lengths[1];
      const shape = { phase, rowCount: rig.backend.bucket(rows, phase), segmentCount: 2 };
      const segments = lengths.map((length, slot) => segmentOf(length, { slot }));
      const step = stepIn(rig.buffer(encodeStep(shape, segments)), shape);
      const mixed = rig.random.normals(rows * 2 * (heads + 1) * ATTENTION_HEAD);
      const weights = { heads, kvHeads: 1, rope, queryNorm, keyNorm };
      return [
        rig.evaluate({ rows, ...shape }, (g, input) => g.attention(step, input(mixed), weights, cache)),
      ];
    },
  };
}

export const EDGE_CASES = [
  unbucketed("decode", 5),
  unbucketed("decode", 13),
  unbucketed("prefill", 35),
  twoSequences("decode", 11, [2, 3]),
  twoSequences("prefill", 2, [19, 5]),
];
