// Which launches CUDA chooses. These need no GPU.

import { describe, expect, setDefaultTimeout, test } from "bun:test";
import * as fc from "fast-check";
import { cudaLowering } from "../../src/backends/cuda/lowering.ts";
import { planPrefetch } from "../../src/backends/cuda/prefetch.ts";
import { findLibrary } from "../../src/backends/libraries.ts";
import { NativeDevice } from "../../src/backends/library.ts";
import { NativeBackend } from "../../src/backends/native-backend.ts";
import { Graph, tensor } from "../../src/graph/graph.ts";
import { MAX_DECODE_ROWS, PRECISIONS } from "../../src/graph/tensor.ts";
import { GPUS } from "../support/kernels/gpus.ts";
import { MOSTLY_CLUSTERS, WIDE_MATMULS } from "../support/kernels/wide-matmuls.ts";

setDefaultTimeout(600_000);

function decodeKernel(gpu, precision, { rows, inputs, outputs, block = 1024 }) {
  const [g, lowering] = [new Graph(), cudaLowering(gpu, precision, { weights: "2bit" })];
  const x = g.rotate(tensor(lowering.bucket(rows, "decode"), inputs), { block }, "decode");
  g.matmul(x, { outputs: outputs.reduce((a, b) => a + b), inputs });
  return lowering.lower(g.ops)[1].launches[0].kernel;
}

describe("lowering", () => {
  test.each(WIDE_MATMULS)("at %s, only Hopper takes two passes at once for %j", (precision, shape) => {
    const wide = Object.values(GPUS).map((gpu) => decodeKernel(gpu, precision, shape).includes("wide"));
    expect(wide).toEqual(Object.values(GPUS).map(({ kernels }) => kernels === "sm_90a"));
    expect(decodeKernel({ ...GPUS.H100, ...MOSTLY_CLUSTERS }, precision, shape)).toContain("cluster");
  });

  test.each([
    [64, 17408, 5120, 30, "matmul_wide_cluster_fast"],
    [64, 17408, 5120, 0, "matmul_decode_fast_4"],
    [64, 5120, 34816, 30, "matmul_wide_fast"],
    [256, 17408, 5120, 30, "matmul_wide_fast"],
  ])(
    "%d rows of %d inputs and %d outputs, with %d clusters, take %s",
    (rows, inputs, outputs, clusters, kernel) => {
      expect(decodeKernel({ ...GPUS.H100, clusters }, "fast", { rows, inputs, outputs: [outputs] })).toBe(
        kernel,
      );
    },
  );

  test("an affine matmul narrows its input only if the op that made it does not", () => {
    const [g, x, matrix] = [new Graph(), tensor(8, 512), { outputs: 512, inputs: 512, bits: 4 }];
    g.denseMatmul(g.denseMatmul(g.norm(g.denseMatmul(x, matrix), { epsilon: 1e-6 }), matrix), matrix);
    const lowered = cudaLowering(GPUS.H100, "fast", { weights: "2bit" }).lower(g.ops);
    expect(lowered.map(({ launches }) => launches.length)).toEqual([2, 1, 1, 1]);
  });

  test.each(Object.entries(GPUS))("every matmul fits the shared memory of an %s", (_, gpu) => {
    for (const precision of PRECISIONS) {
      const lowering = cudaLowering({ name: "", ...gpu }, precision, { weights: "2bit" });
      const g = new Graph();
      for (const [inputs, block] of [
        [1024, 1024],
        [5120, 1024],
        [6144, 1024],
        [17408, 1024],
        [2560, 512],
        [9728, 1],
      ]) {
        const matrix = { outputs: 5120, inputs, gateUp: false };
        for (let rows = 1; rows <= MAX_DECODE_ROWS; rows++) {
          g.matmul(g.rotate(tensor(rows, inputs), { block }, "decode"), matrix);
          for (const bits of [4, 8, 16]) g.denseMatmul(tensor(rows, inputs), { ...matrix, bits });
          g.matmul(g.rotate(tensor(16 * rows, inputs), { block }, "prefill"), matrix);
          g.matmul(g.rotate(tensor(16 * rows, inputs), { block: 1024 }, "prefill"), {
            ...matrix,
            foldable: true,
          });
        }
      }
      const sizes = lowering.lower(g.ops).flatMap(({ launches }) => launches.map((l) => l.sharedBytes ?? 0));
      expect(Math.max(...sizes)).toBeLessThanOrEqual(gpu.sharedBytes - 1024);
    }
  });

  test.each(PRECISIONS)(
    "at %s, a projection of a matmul's normed rows needs no launch at any width",
    (precision) => {
      const lowering = cudaLowering(GPUS.H100, precision, { weights: "2bit" });
      for (let rows = 1; rows <= MAX_DECODE_ROWS; rows++) {
        const [g, x] = [new Graph(), tensor(rows, 5120)];
        const norm = { epsilon: 1e-6 };
        g.matmul(g.rotate(x, { block: 1024 }, "decode", { kind: "norm", norm }), {
          outputs: 16384,
          inputs: 5120,
        });
        const out = g.normProject(x, norm, { bytes: 4 * 96 * 5120 });
        const launches = lowering.lower(g.ops).flatMap(({ launches }) => launches);
        expect(launches.map(({ bindings }) => bindings.includes(out))).toEqual([false, true]);
      }
    },
  );

  test("prefetching stays within each matrix, and never asks for a byte twice", () => {
    const demand = fc
      .record({
        passes: fc.integer({ min: 1, max: 3 }),
        bytes: fc.integer({ min: 4352, max: 4e8 }),
        early: fc.double({ min: 0, max: 1, noNaN: true }),
        microseconds: fc.integer({ min: 1, max: 500 }),
        lead: fc.constantFrom([0, 0], [0, 14e6], [8e6, 20e6]),
      })
      .map((drawn) => ({ ...drawn, earlyBytes: drawn.early * drawn.bytes }));
    const property = fc.property(
      fc.array(demand, { minLength: 1 }),
      fc.constantFrom(0, 3352e9),
      (demands, peakBytesPerSecond) => {
        const plan = planPrefetch(demands, { hopper: true, peakBytesPerSecond });
        expect(plan.at(-1).prefetchNext).toBe(0);
        for (const [i, { prefetchFrom, prefetchTo, prefetchNext, prefetchDelay }] of plan.entries()) {
          expect([prefetchFrom, prefetchTo, prefetchNext].every((share) => share >= 0 && share <= 1)).toBe(
            true,
          );
          expect(prefetchFrom).toBeGreaterThanOrEqual(plan[i - 1]?.prefetchNext ?? 0);
          expect(prefetchDelay).toBe(prefetchDelay >>> 0);
        }
      },
    );
    fc.assert(property, { seed: 1, numRuns: 50 });
  });
});

test("another driver has other numerics, and so shares no prefixes on disk", () => {
  const numericsWith = (driver) => {
    class Driven extends NativeDevice {
      facts() {
        return { ...super.facts(), driver };
      }
    }
    const lowering = cudaLowering(GPUS.H100, "fast", { weights: "2bit" });
    using backend = new NativeBackend("cuda", "fast", new Driven(findLibrary("cpu"), 1, ""), lowering);
    return backend.numerics();
  };
  expect(numericsWith(13000)).toEqual(numericsWith(13000));
  expect(numericsWith(13000)).not.toEqual(numericsWith(13010));
});

describe("int8 prefill", () => {
  function kernelsOf({
    precision = "fast",
    block = 1024,
    inputs = 2048,
    phase = "prefill",
    foldable = [true],
  }) {
    const g = new Graph();
    const x = g.rotate(tensor(64, inputs), { block }, phase);
    for (const verdict of foldable) g.matmul(x, { outputs: 64, inputs, layout: "2bit", foldable: verdict });
    const lowered = cudaLowering(GPUS.H100, precision, { weights: "2bit" }).lower(g.ops);
    return lowered.map(({ launches }) => launches[0].kernel.includes("folded"));
  }

  test("is taken by a rotation and its matmul together", () => {
    expect(kernelsOf({})).toEqual([true, true]);
  });

  test.each([
    { precision: "exact" },
    { block: 1 },
    { phase: "decode" },
    { inputs: 21 * 1024 },
    { foldable: [false] },
    { foldable: [true, false] },
  ])("is not taken with %j", (change) => {
    expect(kernelsOf(change)).not.toContain(true);
  });
});
