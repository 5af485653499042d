// Threadgroup memory is what a staged matmul runs out of first, and attention is bound by its cache. So the
// emulator counts their bytes.

import { dlopen } from "bun:ffi";
import { beforeAll, expect, test } from "bun:test";
import { cachedAttention } from "../../src/backends/metal/checks.ts";
import { defaultChoice, PLAIN_CHOICE } from "../../src/backends/metal/variants.ts";
import { PARAMS } from "../../src/backends/params.ts";
import { Rig, segmentOf } from "../../src/graph/conformance/case.ts";
import { denseMatrix } from "../../src/graph/conformance/draft.ts";
import { Graph } from "../../src/graph/graph.ts";
import { KV_BLOCK } from "../../src/graph/ops.ts";
import { encodeStep, stepIn } from "../../src/graph/step.ts";
import { PRECISIONS } from "../../src/graph/tensor.ts";
import { MODEL_CONFIGS } from "../../src/synthetic/sizes.ts";
import { buildEmulator } from "../../tools/metal-emulator/build.ts";
import { kernelFiles } from "../../tools/native/metal.ts";
import { openEmulator, slowSuite } from "./support.ts";

/** The 27B model's narrowest inputs, at which the joining of sums weighs most. */
const [INPUTS, OUTPUTS] = [MODEL_CONFIGS["27b"].hidden, 64];

let library: string;
async function build() {
  const files = new Map(
    [...kernelFiles()].filter(([name]) => /\.h$|^(repack|rotate|matmul|dense|tensor|attention)/.test(name)),
  );
  library ??= await buildEmulator("traffic", { files });
}

slowSuite("reads of each cached byte in a round", () => {
  beforeAll(build);

  test.each([
    [1, 16, 16, defaultChoice(false)],
    [1, 16, 8, defaultChoice(false)],
    [1, 16, 16, defaultChoice(true)],
    [1, 16, 8, defaultChoice(true)],
    [1, 1, 16, defaultChoice(true)],
    [1, 4, 16, defaultChoice(false)],
    [1, 2, 16, defaultChoice(false)],
    [2, 2, 16, PLAIN_CHOICE],
  ])("are %d for %d rows of the 27B model's heads over %d-bit KV", (reads, rows, bits, choice) => {
    const { watch_slot: watch, slot_traffic: count } = dlopen(library, {
      watch_slot: { args: ["u64", "u64"] },
      slot_traffic: { returns: "u64" },
    }).symbols;
    const { heads, kvHeads, headDim } = MODEL_CONFIGS["27b"].attention;
    using backend = openEmulator(library, "tensor-ops");
    using rig = new Rig(backend, "traffic");
    const shape = { heads: heads / kvHeads, kvHeads: 1, headDim };
    const { cache, weights, width } = cachedAttention(rig, shape, 2 * KV_BLOCK, bits);
    // As in the engine, and unlike in rig.step, a lone sequence has no empty segment beside it.
    const pass = { phase: "decode", rowCount: rows, segmentCount: 1 };
    const encoded = encodeStep(pass, [segmentOf(rows, { start: 2 * KV_BLOCK - rows })]);
    const step = stepIn({ buffer: rig.buffer(encoded), offset: 0 }, pass);
    // At 8 bits a scale is read with each eight codes, so only the keys' codes are watched.
    const bytes = bits === 16 ? cache.pool.bytes : KV_BLOCK * headDim;
    watch(Object.keys(PARAMS.Attention.buffers).indexOf("pool"), bytes);
    backend.under(choice, () =>
      rig.evaluate({ rows, rowCount: step.rowCount }, (g, input) =>
        g.attention(step, input(rig.random.normals(rows * width)), weights, cache),
      ),
    );
    expect(Number(count()) / bytes).toBe(reads);
  });
});

slowSuite("bytes of threadgroup memory for each weight", () => {
  beforeAll(build);

  /** Reads and writes by the ops that `record` adds, beyond those of a rotation. */
  function bytesMoved(choice, rows, phase, record) {
    const { threadgroup_traffic: count } = dlopen(library, {
      threadgroup_traffic: { returns: "u64" },
    }).symbols;
    using backend = openEmulator(library, "tensor-ops");
    using rig = new Rig(backend, "traffic");
    const [without, including] = [() => {}, record].map((add) => {
      const g = new Graph();
      const x = g.input(rows, INPUTS);
      add(g, rig, x, g.rotate(x, rig.rotation(INPUTS), phase));
      const before = count();
      backend.under(choice, () => backend.compile(g)).run();
      return Number(count() - before);
    });
    return (including - without) / (INPUTS * OUTPUTS);
  }

  const ternary = (g, rig, _, rotated) =>
    g.matmul(rotated, rig.backend.loadMatrix({ stacked: [rig.ternary(OUTPUTS, INPUTS)] }));
  const drafter = (bits) => (g, rig, x) =>
    g.denseMatmul(x, denseMatrix(rig, { outputs: OUTPUTS, inputs: INPUTS, bits, gateUp: false }));
  const M5 = defaultChoice(true, "fast");

  // Each strand or split writes a float for each row and output, which is then read.
  const joining = (parts, rows) => (parts * rows * 2 * 4) / INPUTS;

  test.each(PRECISIONS)("the M5's 16-row verify at %s moves 0.2, where 2 are allowed", (precision) => {
    expect(bytesMoved(defaultChoice(true, precision), 16, "decode", ternary)).toBe(0.2);
  });

  test.each([
    [
      "its staged sibling",
      { ...PLAIN_CHOICE, "rows-9-16": "tensor-16x8" },
      16,
      "decode",
      ternary,
      4 + joining(8, 16),
    ],
    ["an 8-row verify before the M5", defaultChoice(false), 8, "decode", ternary, joining(8, 8)],
    ["int8 prefill", M5, 1, "prefill", ternary, 0],
    ["a 4-bit drafter before the M5", defaultChoice(false), 8, "decode", drafter(4), joining(4, 8)],
    ["a BF16 drafter before the M5", defaultChoice(false), 8, "decode", drafter(16), joining(4, 8)],
    ["its staged sibling", PLAIN_CHOICE, 8, "decode", drafter(16), 8 + joining(4, 8)],
    ["a 4-bit drafter on the M5", M5, 16, "decode", drafter(4), joining(4, 16)],
    ["a BF16 drafter on the M5", M5, 16, "decode", drafter(16), joining(4, 16)],
  ])("%s", (_, choice, rows, phase, record, bytes) => {
    expect(bytesMoved(choice, rows, phase, record)).toBeCloseTo(bytes, 6);
  });
});
