// What CUDA's kernels give under each launch shape, on a GPU.

import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { foldedLaunches, foldedTiles } from "../../src/backends/cuda/folded.ts";
import { cudaLowering } from "../../src/backends/cuda/lowering.ts";
import { PREFILL_TILES } from "../../src/backends/cuda/matmuls.ts";
import { findLibrary } from "../../src/backends/libraries.ts";
import { NativeDevice } from "../../src/backends/library.ts";
import { NativeBackend } from "../../src/backends/native-backend.ts";
import { Engine } from "../../src/engine/engine.ts";
import { upload, uploadDense } from "../../src/graph/backend.ts";
import { manySequences } from "../../src/graph/conformance/attention.ts";
import { bf16, Rig } from "../../src/graph/conformance/case.ts";
import { DRAFT_CASES, denseCase, denseMatrix } from "../../src/graph/conformance/draft.ts";
import { projectionCase } from "../../src/graph/conformance/linear.ts";
import { CASES, checkCase } from "../../src/graph/conformance/suite.ts";
import { linearCase } from "../../src/graph/conformance/vision.ts";
import { Graph } from "../../src/graph/graph.ts";
import { MAX_DECODE_ROWS, PRECISIONS, WEIGHT_LAYOUTS } from "../../src/graph/tensor.ts";
import { MODEL_CONFIGS } from "../../src/synthetic/sizes.ts";
import { Random } from "../../src/util/random.ts";
import { openCheckpoint } from "../../src/weights/checkpoint.ts";
import { quantized, roundedToBf16 } from "../../src/weights/quantize.ts";
import { availableBackends } from "../support/backends.ts";
import { temporaryDirectory } from "../support/checkpoints.ts";
import { writeSyntheticCheckpoint } from "../support/file-jobs.ts";
import { GPUS } from "../support/kernels/gpus.ts";
import { MOSTLY_CLUSTERS, WIDE_MATMULS } from "../support/kernels/wide-matmuls.ts";

setDefaultTimeout(600_000);

/** Each op of a drafter's layer that can leave its result in BF16, before an affine matmul. */
function narrowingSteps(rig, bits) {
  const matrix = (outputs, inputs, gateUp = false) => denseMatrix(rig, { outputs, inputs, bits, gateUp });
  const [norm, base] = [rig.norm(384), rig.buffer(rig.random.normals(4 * 384))];
  const [projection, gateUp, down] = [matrix(96, 384), matrix(1280, 384, true), matrix(384, 640)];
  return [
    (g, x) => g.norm(x, norm),
    (g, x) => g.blockConv(x, { coefficients: g.denseMatmul(x, projection), base, blockRows: 4 }, 0),
    (g, x) => g.denseMatmul(x, gateUp),
    (g, x) => g.denseMatmul(x, down),
  ];
}

describe.skipIf(!availableBackends.includes("cuda"))("on a GPU", () => {
  function open(facts, tiles, precision = "exact", options = "", weights = "2bit") {
    const native = new NativeDevice(findLibrary("cuda"), 0, options);
    const lowering = cudaLowering({ ...native.facts(), ...facts }, precision, { weights }, tiles);
    return new NativeBackend("cuda", precision, native, lowering, { weights });
  }

  let wide = "";
  function wideCheckpoint() {
    const size = { ...MODEL_CONFIGS["27b"], vocab: 1024, layers: MODEL_CONFIGS["27b"].layers.slice(0, 8) };
    if (!wide) {
      wide = join(temporaryDirectory(), "wide");
      writeSyntheticCheckpoint({ size, seed: 1, output: wide });
    }
    return wide;
  }

  test("every prefill tile is right, and gives the same bits", () => {
    const entry = projectionCase({
      phase: "prefill",
      rows: 150,
      inputs: 2048,
      outputs: [350],
      epilogue: "residual",
    });
    const results = PREFILL_TILES.map((tile) => {
      using backend = open({}, [tile]);
      expect(checkCase(entry, backend).passed).toBe(true);
      return entry.run(new Rig(backend, entry.name));
    });
    for (const result of results) expect(result).toEqual(results[0]);
  });

  test("every tile of the vision tower's matmul is right, and gives the same bits", () => {
    const entry = linearCase(500, 592, 304, "geluTanh", true);
    // On Hopper, these numbers of SMs get tiles of 256, 128 and 64 rows.
    const results = [1, 12, 132].map((units) => {
      using backend = open({ units });
      expect(checkCase(entry, backend).passed).toBe(true);
      return Bun.hash(entry.run(new Rig(backend, entry.name))[0]);
    });
    expect(new Set(results).size).toBe(1);
  });

  test.each(["residual", "gateUp"])(
    "every int8 tile and split is right with a %s epilogue, and gives the same bits",
    (epilogue) => {
      const outputs = epilogue === "gateUp" ? [348, 348] : [700];
      const entry = projectionCase({
        phase: "prefill",
        rows: 300,
        inputs: 3072,
        outputs,
        epilogue,
        foldable: true,
      });
      using probe = new NativeDevice(findLibrary("cuda"), 0, "");
      // With two SMs, each block has several jobs.
      const gpu = { smCount: 2, sharedBytes: probe.facts().sharedBytes };
      const results = foldedTiles(gpu).flatMap((tile) =>
        [1, 2, 5].map((splits) => {
          const native = new NativeDevice(findLibrary("cuda"), 0, "");
          const lowering = cudaLowering(native.facts(), "fast", { weights: "2bit" });
          const forced = ({ op, launches }) => ({
            op,
            launches: op.kind === "matmul" ? foldedLaunches(op, gpu, tile, splits) : launches,
          });
          const lower = (ops) => lowering.lower(ops).map(forced);
          using backend = new NativeBackend("cuda", "fast", native, { ...lowering, lower });
          expect(checkCase(entry, backend).passed).toBe(true);
          return Bun.hash(entry.run(new Rig(backend, entry.name))[0]);
        }),
      );
      expect(new Set(results).size).toBe(1);
    },
  );

  test.each([
    ["scales six times apart", true, { scale: -6 }],
    ["a zero scale", true, { scale: 0 }],
    ["a larger scale", false, { scale: 6.01 }],
    ["a smaller scale", false, { scale: 0.16 }],
    ["an infinite scale", false, { scale: Number.POSITIVE_INFINITY }],
    ["a NaN scale", false, { scale: Number.NaN }],
    ["code 3", false, { code: 3 }],
  ])("a matrix with %s in one row is foldable: %p", (_, foldable, { scale = 1, code = 2 }) => {
    using backend = open({}, undefined, "fast");
    for (const row of [0, 11, 34]) {
      const source = new Rig(backend, "survey").ternary(35, 1536, true);
      new Float16Array(source.scales.buffer).fill(1).fill(scale, 12 * row + 11, 12 * row + 12);
      source.codes[96 * row + 5 + row] = code << 30;
      expect(backend.loadMatrix({ stacked: [source] }).foldable).toBe(foldable);
    }
  });

  test.each([16, 8, 4])("a long prompt gives the same bits however it is cut, with %d-bit KV", (kvBits) => {
    using backend = open({}, undefined, "fast");
    using checkpoint = openCheckpoint(wideCheckpoint());
    const engine = new Engine(backend, checkpoint, { kvBits });
    const random = new Random(1, "cuts");
    const prompt = Array.from({ length: 2500 }, () => random.below(1024));
    const results = Array.from({ length: 40 }, (_, turn) => {
      using sequence = engine.open();
      let logits = new Float32Array();
      for (let at = 0; at < prompt.length; ) {
        const piece = prompt.slice(at, turn === 0 ? undefined : at + 1 + random.below(30 * turn));
        ({ logits } = engine.prefill(sequence, piece, { logits: true }));
        at += piece.length;
      }
      return Bun.hash(logits);
    });
    expect(new Set(results).size).toBe(1);
  });

  test.each([1, 7, 11, 16, 40])("a smaller GPU gives the same bits for %d rows", (rows) => {
    const entry = projectionCase({
      phase: "decode",
      rows,
      inputs: 6144,
      outputs: [700],
      epilogue: "residual",
    });
    using whole = open({});
    using smaller = open({ units: 3, sharedBytes: GPUS["RTX 4090"].sharedBytes });
    expect(entry.run(new Rig(smaller, entry.name))).toEqual(entry.run(new Rig(whole, entry.name)));
  });

  test.each(WIDE_MATMULS)(
    "two passes at once give the bits of narrow passes, at %s for %j",
    (precision, shape) => {
      const entry = projectionCase({ phase: "decode", ...shape });
      for (const weights of WEIGHT_LAYOUTS) {
        const gpus = [{ sharedBytes: GPUS["RTX 4090"].sharedBytes }, {}, { clusters: 0 }, MOSTLY_CLUSTERS];
        const [narrow, ...wide] = gpus.map((facts) => {
          using backend = open(facts, undefined, precision, "", weights);
          return Bun.hash(entry.run(new Rig(backend, entry.name))[0]);
        });
        expect(wide).toEqual([narrow, narrow, narrow]);
      }
    },
  );

  test.each([4, 8].flatMap((bits) => [4, 8, 12, 40].map((rows) => [bits, rows])))(
    "an input that its own op narrowed gives the same bits, at %d bits for %d rows",
    (bits, rows) => {
      using backend = open({});
      const rig = new Rig(backend, "narrowing");
      const [steps, first] = [narrowingSteps(rig, bits), rig.random.normals(rows * 384)];
      const apart = steps.reduce((x, step) => rig.evaluate({ rows }, (g, input) => step(g, input(x))), first);
      const together = rig.evaluate({ rows }, (g, input) =>
        steps.reduce((x, step) => step(g, x), input(first)),
      );
      expect(apart.every(Number.isFinite)).toBe(true);
      expect(together).toEqual(apart);
    },
  );

  // After 2,010 tokens, some of the sequences are short enough for one block, and the others are split.
  test.each([
    { heads: 12, kvHeads: 2, headDim: 256, cached: 0, bits: 16 },
    { heads: 12, kvHeads: 2, headDim: 256, cached: 2010, bits: 16 },
    { heads: 24, kvHeads: 4, headDim: 256, cached: 500, bits: 8 },
    { heads: 16, kvHeads: 2, headDim: 128, cached: 2010, bits: 16 },
    { heads: 15, kvHeads: 5, headDim: 64, gated: false, cached: 2010, bits: 16 },
  ])("attention gives a row the same bits among many sequences, with %j", (shape) => {
    using backend = open({});
    expect(checkCase(manySequences(shape), backend).error).toBe(0);
  });

  test("attention gives the same bits where a block takes several splits", () => {
    using whole = open({});
    using smaller = open({ units: 1 });
    const cases = CASES.filter(({ name }) => /attention.* [1-9]\d{2,} tokens cached/.test(name));
    expect(cases).not.toBeEmpty();
    for (const entry of cases)
      expect(entry.run(new Rig(smaller, entry.name))).toEqual(entry.run(new Rig(whole, entry.name)));
  });

  test("the delta net gives the same bits where a block takes many heads in turn", () => {
    using backend = open({ units: 1 });
    const entry = CASES.find(({ name }) => name.startsWith("delta net: many sequences"));
    expect(checkCase(entry, backend).error).toBe(0);
  });

  test.each([1, 2, 4])("dense matmuls are right in the tiles that %d SMs get", (units) => {
    using backend = open(units === 2 ? { ...GPUS["RTX 4090"], units } : { units });
    const cases = DRAFT_CASES.filter(({ name }) => name.includes("-bit dense matmul"));
    expect(cases).not.toBeEmpty();
    expect(cases.filter((entry) => !checkCase(entry, backend).passed).map(({ name }) => name)).toEqual([]);
  });

  test.each([8, 17])(
    "a BF16 matmul of %d rows gives the same bits 500 times, on any number of blocks",
    (rows) => {
      const [outputs, inputs] = [5120, 4224];
      const random = new Random(1, "streamed");
      const [weights, x] = [bf16(random.normals(outputs * inputs)), random.normals(rows * inputs)];
      const results = [{}, { units: 7, sharedBytes: GPUS["RTX 4090"].sharedBytes }].flatMap((facts) => {
        using backend = open(facts);
        const g = new Graph();
        const matrix = { data: upload(backend, weights), outputs, inputs, bits: 16, gateUp: true };
        const input = g.input(rows, inputs);
        const out = g.output(g.denseMatmul(input, matrix));
        const program = backend.compile(g);
        return Array.from({ length: 250 }, () => {
          program.write(input, x);
          program.run();
          return Bun.hash(program.read(out, new Float32Array(out.rows * out.width)));
        });
      });
      expect(new Set(results).size).toBe(1);
    },
  );

  test.each([4, 8])("the GPU quantises BF16 to %d bits exactly as the host does", (bits) => {
    using backend = open({});
    const [outputs, inputs] = [202, 1152];
    const weights = new Random(1, "quantised")
      .normals(outputs * inputs)
      .fill(0, 0, 64)
      .fill(-3, 64, 128);
    const source = roundedToBf16("weights", outputs, inputs, (first, values) =>
      values.set(weights.subarray(first * inputs, first * inputs + values.length)),
    );
    const [device, host] = [source, quantized(source, bits)].map((given) => {
      const { data } = uploadDense(backend, given, true, bits);
      return backend.read({ buffer: data, offset: 0 }, new Int32Array(data.bytes / 4));
    });
    expect(device).toEqual(host);
  });

  test.each([
    [4, 2, 2944, 4330, "gateUp"],
    [8, 17, 1408, 2300, "residual"],
  ])("a %d-bit matmul of %d rows laps its rings, in one wave or several", (...shape) => {
    for (const facts of [{}, { units: 7, sharedBytes: GPUS["RTX 4090"].sharedBytes }]) {
      using backend = open(facts);
      expect(checkCase(denseCase(...shape), backend)).toMatchObject({ passed: true });
    }
  });

  test.each(PRECISIONS)(
    "at %s and the 27B's widths, a stream has the same bits in every bucket",
    (precision) => {
      using backend = open({}, undefined, precision);
      using checkpoint = openCheckpoint(wideCheckpoint());
      const engine = new Engine(backend, checkpoint, { slots: MAX_DECODE_ROWS });
      const widths = new Set(
        Array.from({ length: MAX_DECODE_ROWS }, (_, i) => backend.bucket(i + 1, "decode")),
      );
      const results = [...widths].map((length) => {
        using owner = new DisposableStack();
        const sequences = Array.from({ length }, () => owner.use(engine.open()));
        const steps = [1, 2, 3].map((step) =>
          engine.decode(sequences.map((sequence, i) => ({ sequence, tokens: [step + length - i] }))),
        );
        return steps.map((step) => step.at(-1)[0].top[0].logit).join();
      });
      expect(new Set(results).size).toBe(1);
    },
  );

  // Stages of the ring are refilled only at the real widths, and a fault there showed in one pass of a hundred.
  test.each([
    [1, "fast"],
    [8, "fast"],
    [17, "fast"],
    [16, "exact"],
    [64, "fast"],
  ])("a pass of %d rows at %s gives the same bits 2,000 times", (rows, precision) => {
    using backend = open({}, undefined, precision);
    using checkpoint = openCheckpoint(wideCheckpoint());
    const engine = new Engine(backend, checkpoint, { maxTentative: rows });
    using sequence = engine.open();
    engine.prefill(sequence, [1, 2, 3]);
    const tokens = Array.from({ length: rows }, (_, i) => i);
    const results = Array.from({ length: 2000 }, () => {
      const [predictions] = engine.decode([{ sequence, tokens, tentative: rows }]);
      sequence.truncate(3);
      return predictions.map(({ top }) => top[0].logit).join();
    });
    expect(new Set(results).size).toBe(1);
  });

  test.each(["", "unpooled"])(
    "with options %p, host memory may be reused as soon as a write returns",
    (options) => {
      using backend = open({}, undefined, "exact", options);
      const sizes = [0, 1, 3, 1000, 40_000, 65_536, 40_000, 65_537, 5, 2 ** 22, 7];
      const words = new Int32Array(Math.max(...sizes));
      const buffers = sizes.map((size, i) => {
        const buffer = backend.allocate(4 * size);
        backend.write({ buffer, offset: 0 }, words.fill(i + 1, 0, size).subarray(0, size));
        return buffer;
      });
      for (const [i, buffer] of buffers.entries()) {
        const read = backend.read({ buffer, offset: 0 }, new Int32Array(sizes[i]));
        expect(read.findIndex((word) => word !== i + 1)).toBe(-1);
      }
    },
  );

  test.each(["", "unpooled"])(
    "with options %p, the GPU goes on working after it runs out of memory",
    (options) => {
      using backend = open({}, undefined, "exact", options);
      expect(() => backend.allocate(2 ** 42)).toThrow(expect.objectContaining({ code: "out_of_memory" }));
      expect(backend.read({ buffer: backend.allocate(8), offset: 4 }, Int32Array.of(7))).toEqual(
        Int32Array.of(0),
      );
    },
  );
});
