// What is particular to the CPU back end: variants, threads, and the host's errors.

import { describe, expect, spyOn, test } from "bun:test";
import { CPU_CONSTANTS } from "../../src/backends/cpu/constants.ts";
import { cpuLowering } from "../../src/backends/cpu/lowering.ts";
import { TABLE_VARIANTS, tableGainOf } from "../../src/backends/cpu/tables.ts";
import { findLibrary } from "../../src/backends/libraries.ts";
import { NativeDevice } from "../../src/backends/library.ts";
import { openBackend } from "../../src/backends/open.ts";
import {
  bf16,
  F32_ERROR,
  integerColumn,
  NO_ERROR,
  Rig,
  segmentOf,
} from "../../src/graph/conformance/case.ts";
import { projectionCase } from "../../src/graph/conformance/linear.ts";
import { CASES } from "../../src/graph/conformance/suite.ts";
import { Graph } from "../../src/graph/graph.ts";
import { KV_BLOCK, kvBlockBytes } from "../../src/graph/ops.ts";
import { encodeSampleRecords, GREEDY, SAMPLED } from "../../src/graph/sampling.ts";
import { PRECISIONS } from "../../src/graph/tensor.ts";
import { AFFINE_GROUP } from "../../src/weights/types.ts";
import { CPU_VARIANTS, cpuTarget } from "../../tools/native/cpu.ts";
import { availableBackends } from "../support/backends.ts";
import { conformance, tritsConformance } from "../support/kernels/conformance.ts";
import {
  EVERY_TRIT_RUN,
  HALF_ROW_CASES,
  halfSource,
  PANEL_CASES,
  TABLE_CASES,
} from "../support/kernels/cpu-cases.ts";

const VARIANTS = Object.keys(CPU_VARIANTS[process.arch]);

/** Every way in which the matmul kernels divide rows into groups, and both sides of the change of kernel. */
const ROW_COUNTS = [2, 3, 4, 6, 7, 11, 16, 17, 18, 19, 23].map((rows) =>
  projectionCase({ phase: "decode", rows, inputs: 1024, outputs: [75], epilogue: "residual" }),
);

/** Both dense kernels and every height of tile, with a short last chunk and panel. Nothing is rounded to BF16. */
const DENSE_ROW_COUNTS = [4, 8, 16].map((bits) => ({
  name: `${bits}-bit dense matmuls of 1 to 7 rows, in F32`,
  tolerance: F32_ERROR,
  run: (rig) => {
    const [outputs, inputs] = [38, 640];
    const words = rig.random.fillWords(new Uint32Array((outputs * inputs * bits) / 32));
    const data = rig.buffer(bits === 16 ? words.map((word) => (word & 0x81ff81ff) | 0x3c003c00) : words);
    const scaleBias =
      bits === 16
        ? undefined
        : rig.buffer(rig.random.normals((2 * outputs * inputs) / AFFINE_GROUP, 0, 1e-3));
    return [1, 2, 3, 4, 5, 6, 7].flatMap((rows) =>
      [false, true].map((gateUp) => {
        const [x, residual] = [inputs, outputs].map((width) => rig.random.normals(rows * width));
        const matrix = { data, scaleBias, outputs, inputs, bits, gateUp };
        return rig.evaluate({ rows }, (g, input) =>
          g.denseMatmul(input(x), matrix, gateUp ? undefined : input(residual)),
        );
      }),
    );
  },
}));

const WIDE_COPY = {
  name: "copy rows that are wider than one task",
  tolerance: NO_ERROR,
  run: (rig) => {
    const x = rig.random.normals(3 * (CPU_CONSTANTS.COPY_WORDS + 5));
    return [rig.evaluate({ rows: 3 }, (g, input) => g.gather(input(x), rig.integers([2, 0]), 2))];
  },
};

/** The flat rows differ only in their lowest bits, and top-k falls on both sides of the number of runs. */
const SAMPLE_EDGES = {
  name: "sample finds an edge in every digit",
  tolerance: NO_ERROR,
  run: (rig) => {
    const width = 5 * CPU_CONSTANTS.SAMPLE_RUN + 3;
    const records = [0, 1, 2, 6, 7, width - 1].flatMap((topK) =>
      [0.01, 0.37, 0.93, 1].map((topP) => {
        return {
          ...GREEDY,
          temperature: 3,
          topK,
          topP,
          key0: rig.random.uint32(),
          key1: rig.random.uint32(),
        };
      }),
    );
    const rows = records.length;
    const inputs = {
      records: rig.integers([...encodeSampleRecords(records)]),
      tokens: rig.integers([0]),
      counts: rig.buffer(new Int32Array(1)),
    };
    return [
      [0, 2],
      [-7, 1e-3],
      [7, 2e-6],
      [0, 0],
    ].map(([mean, deviation]) => {
      const logits = rig.random.normals(rows * width, mean, deviation);
      return integerColumn(
        rig.evaluate({ rows }, (g, input) => g.sample(input(logits), inputs)),
        SAMPLED.width,
        0,
      );
    });
  },
};

const OWN_CASES = [
  ...ROW_COUNTS,
  ...DENSE_ROW_COUNTS,
  ...TABLE_CASES,
  ...PANEL_CASES,
  ...HALF_ROW_CASES,
  WIDE_COPY,
  SAMPLE_EDGES,
];

/** Which kernel is faster depends on the processor, so tests say which to take. */
const [TABLES, NO_TABLES] = [{ tableGain: 1.8 }, { tableGain: 0 }];

const requireAll = process.env.MLXFAST_REQUIRE_ALL === "1";
const THREAD_CASES = [...CASES, ...OWN_CASES].filter(
  (entry) => "run" in entry && (process.env.MLXFAST_SYSTEM_SUITES === "1" || !entry.large),
);

const open = (options = {}) => openBackend({ backend: "cpu", precision: "fast", ...options });
const openDevice = (threads = 0, kernels = "") => new NativeDevice(findLibrary("cpu"), threads, kernels);

function factsOf(threads, kernels) {
  using device = openDevice(threads, kernels);
  return device.facts();
}

function resultBits(options) {
  using backend = open(options);
  return THREAD_CASES.map((entry) => {
    using rig = new Rig(backend, entry.name);
    return [entry.name, Bun.hash(Bun.concatArrayBuffers(entry.run(rig)))];
  });
}

function embedAll(rig, source) {
  const matrix = rig.backend.loadHalfMatrix({ stacked: [source] });
  const tokens = Array.from({ length: source.outputs }, (_, i) => i);
  const step = rig.step("prefill", [segmentOf(tokens.length, { tokens })]);
  return rig.evaluate({ rows: tokens.length }, (g) => g.halfEmbed(step, matrix));
}

function variantSuite(kernels) {
  for (const precision of PRECISIONS) {
    describe(precision, () => {
      conformance({ backend: "cpu", precision, kernels, threads: 3, ...TABLES }, [...CASES, ...OWN_CASES]);

      describe("without tables", () => {
        conformance({ backend: "cpu", precision, kernels, threads: 3, ...NO_TABLES }, [
          ...ROW_COUNTS,
          ...PANEL_CASES,
        ]);
      });

      describe("trits", () => {
        tritsConformance(
          { backend: "cpu", precision, kernels, threads: 3 },
          ({ large }) => requireAll || !large,
        );
        conformance({ backend: "cpu", precision, kernels, threads: 3, weights: "trits", ...TABLES }, [
          ...ROW_COUNTS,
          ...TABLE_CASES,
        ]);
        describe("without tables", () => {
          conformance({ backend: "cpu", precision, kernels, threads: 3, weights: "trits", ...NO_TABLES }, [
            ...ROW_COUNTS,
            ...TABLE_CASES,
          ]);
        });
      });

      test("1, 2 and 19 threads give the same bits", () => {
        const [alone, ...others] = [1, 2, 19].map((threads) => resultBits({ precision, kernels, threads }));
        expect(others).toEqual([alone, alone]);
      });

      test("a NaN or an infinity survives quantisation, in its own row only", () => {
        using backend = open({ precision, kernels });
        using rig = new Rig(backend, "not finite");
        const matrix = backend.loadMatrix({ stacked: [rig.ternary(8, 1024)] });
        const rotation = rig.rotation(1024);
        const x = rig.random.normals(3 * 1024);
        [x[5], x[2048 + 700]] = [Number.NaN, Number.POSITIVE_INFINITY];
        const y = rig.evaluate({ rows: 3 }, (g, input) =>
          g.matmul(g.rotate(input(x), rotation, "decode"), matrix),
        );
        expect([...y].map(Number.isFinite)).toEqual([false, true, false].flatMap((is) => Array(8).fill(is)));
      });
    });
  }

  conformance({ backend: "cpu", precision: "exact", kernels, weights: "trits" }, [EVERY_TRIT_RUN]);

  test("at fast, a BF16 weight of 128 steps or more is exact, and a smaller one within half a step", () => {
    using backend = open({ kernels });
    using rig = new Rig(backend, "packing");
    // Each row has the same largest weight. The others, in places that move on, are every value of both signs over 17 binades.
    const [inputs, largest, step] = [64, 255 / 128, 2 ** -13];
    const values = Array.from(
      { length: 17 * 256 },
      (_, i) => (128 + (i % 128)) * (i & 128 ? -1 : 1) * 2 ** (-7 - (i >> 8)),
    );
    const rows = Math.ceil(values.length / 7);
    const weights = Float32Array.from({ length: rows * inputs }, (_, i) => {
      const [row, column] = [Math.floor(i / inputs), (i + Math.floor(i / inputs)) % inputs];
      return column === 0 ? largest : column <= 7 ? (values[7 * row + column - 1] ?? 0) : 0;
    });
    const got = embedAll(rig, halfSource(bf16(weights), inputs, true));
    const limit = (weight) => (Math.abs(weight) >= 128 * step ? 0 : step / 2);
    expect([...weights].filter((weight, i) => !(Math.abs(got[i] - weight) <= limit(weight)))).toEqual([]);
  });

  test("a BF16 weight that is not finite spoils its own row only", () => {
    using backend = open({ kernels });
    using rig = new Rig(backend, "not finite");
    const [rows, inputs] = [32, 64];
    const halves = bf16(rig.random.normals(rows * inputs));
    const clean = embedAll(rig, halfSource(halves, inputs, true));
    const got = embedAll(rig, halfSource(halves.fill(0x8000, 0, inputs).fill(0x7f80, 0, 1), inputs, true));
    expect([...got]).toEqual([...clean].fill(Number.NaN, 0, inputs));
  });

  test("the cache holds each value's nearest F16, ties to even", () => {
    using backend = open({ kernels });
    using rig = new Rig(backend, "halves");
    const headDim = 256;
    const values = rig.random.normals(headDim).map((value, i) => value * 2 ** ((i % 48) - 30));
    values.set([
      0,
      -0,
      2 ** -25,
      3 * 2 ** -25,
      2 ** -14 - 2 ** -26,
      1 + 2 ** -11,
      1 + 3 * 2 ** -11,
      65519,
      -65520,
    ]);
    const qkv = rig.random.normals(4 * headDim);
    qkv.set(values, 3 * headDim);
    const weights = rig.attention({ heads: 1, kvHeads: 1, headDim });
    const [pool, zeros] = [backend.allocate(kvBlockBytes(weights)), backend.allocate(4)];
    const step = rig.step("decode", [segmentOf(1, {})]);
    rig.evaluate({ rows: 1 }, (g, input) =>
      g.attention(step, input(qkv), weights, { pool, blockTable: zeros, blocksPerSlot: 1, bits: 16 }),
    );
    const stored = backend.read({ buffer: pool, offset: 2 * KV_BLOCK * headDim }, new Uint16Array(headDim));
    expect(stored).toEqual(new Uint16Array(Float16Array.from(values).buffer));
  });

  test("every finite F16 scale is read exactly", () => {
    using backend = open({ kernels });
    using rig = new Rig(backend, "scales");
    // Each token's row has the weight +1 first and zeros after it, so its transform is its scale / 32.
    const tokens = Array.from({ length: 2 ** 16 }, (_, bits) => bits).filter(
      (bits) => (bits & 0x7c00) !== 0x7c00,
    );
    const codes = Uint32Array.from({ length: 64 * 2 ** 16 }, (_, i) => (i % 64 ? 0x55555555 : 0x55555556));
    const scales = Uint16Array.from({ length: 8 * 2 ** 16 }, (_, i) => i >> 3);
    const table = { codes: rig.buffer(codes), scales: rig.buffer(scales), width: 1024 };
    const rotation = { block: 1024, signs: rig.buffer(new Float32Array(1024).fill(1)) };
    const halves = new Float16Array(scales.buffer);
    const wrong = [];
    for (let first = 0; first < tokens.length; first += 2048) {
      const some = tokens.slice(first, first + 2048);
      const step = rig.step("prefill", [segmentOf(some.length, { tokens: some })]);
      const rows = rig.evaluate({ rows: some.length }, (g) => g.embed(step, table, rotation));
      wrong.push(...some.filter((token, row) => 32 * rows[1024 * row] !== halves[8 * token]));
    }
    expect(wrong).toEqual([]);
  });
}

function hostSuite(supported) {
  test("the default is the best variant that the processor runs", () => {
    expect(supported).toEqual(VARIANTS.filter((name) => supported.includes(name)));
    expect(supported.at(-1)).toBe("portable");
    expect(factsOf().kernels).toBe(supported[0]);
    expect(factsOf(5, "portable")).toMatchObject({ kernels: "portable", units: 5 });
  });

  test("an unknown or unsupported variant is refused with the choices", () => {
    for (const kernels of ["avx", ...VARIANTS.filter((name) => !supported.includes(name))]) {
      expect(() => open({ kernels })).toThrow(`Choose from: ${supported.join(", ")}.`);
    }
  });

  test.each(TABLE_VARIANTS)("%s takes tables for the cases that are meant to test them", (kernels) => {
    for (const precision of PRECISIONS) {
      for (const units of [2, 3]) {
        const kernelOf = (rows, outputs, { tableGain } = TABLES) => {
          const lowering = cpuLowering({ units, kernels }, precision, () => tableGain);
          const g = new Graph();
          const buffer = { bytes: 0 };
          const x = g.rotate(g.input(rows, 1024), { block: 1024, signs: buffer }, "prefill");
          g.output(g.matmul(x, { buffer, outputs, inputs: 1024, gateUp: false, layout: "2bit" }));
          return lowering.lower(g.ops).at(-1).launches[0].kernel;
        };
        for (const { rows, outputs } of TABLE_CASES) {
          expect(kernelOf(rows, outputs)).toBe(`matmul_tables_${precision}`);
          expect(kernelOf(rows, outputs, { tableGain: 1 })).toBe(`matmul_prefill_${precision}`);
          expect(kernelOf(CPU_CONSTANTS.STREAM_ROWS / 2, outputs)).toBe(`matmul_decode_${precision}`);
        }
      }
    }
  });

  test.each(TABLE_VARIANTS.filter((name) => supported.includes(name)))(
    "%s times its tables once",
    (kernels) => {
      using device = openDevice(2, kernels);
      using profile = spyOn(device, "profile");
      const gain = tableGainOf(device, kernels);
      profile.mockClear();
      expect([gain > 0 && Number.isFinite(gain), tableGainOf(device, kernels)]).toEqual([true, gain]);
      expect(profile).not.toHaveBeenCalled();
    },
  );

  test("too many threads are refused", () => {
    expect(() => open({ threads: 100_000 })).toThrow(/100000 threads are too many/);
  });

  test.skipIf(!Bun.which("taskset"))("the default thread count follows the affinity mask", async () => {
    const [, cpu] = (await Bun.file("/proc/self/status").text()).match(/Cpus_allowed_list:\s*(\d+)/);
    const script = `
      import { NativeDevice } from ${JSON.stringify(import.meta.resolve("../../src/backends/library.ts"))};
      console.write(new NativeDevice(${JSON.stringify(findLibrary("cpu"))}, 0, "").facts().units + "");`;
    expect(Bun.spawnSync(["taskset", "-c", cpu, process.execPath, "-e", script]).stdout.toString()).toBe("1");
  });

  test("an impossible buffer is an error, and the device goes on", () => {
    using backend = open();
    expect(() => backend.allocate(2 ** 52)).toThrow(expect.objectContaining({ code: "out_of_memory" }));
    expect(backend.read({ buffer: backend.allocate(8), offset: 0 }, new Int32Array(2))).toEqual(
      Int32Array.of(0, 0),
    );
  });

  test("a buffer reads as zeros, and takes memory only where it is touched", () => {
    using backend = open();
    const before = process.memoryUsage.rss();
    const buffer = backend.allocate(2 ** 30 + 12);
    backend.write({ buffer, offset: 2 ** 30 + 4 }, Int32Array.of(7));
    expect(backend.read({ buffer, offset: 2 ** 30 }, new Int32Array(3))).toEqual(Int32Array.of(0, 7, 0));
    expect(process.memoryUsage.rss() - before).toBeLessThan(2 ** 28);
  });

  test("an unknown kernel or a wrong argument list is refused when the program is recorded", () => {
    using device = openDevice();
    const record = (kernel) => () =>
      device.createProgram([{ kernel, grid: [1], bindings: [], scalars: [1] }]);
    expect(record("transpose")).toThrow(/no kernel named transpose/);
    expect(record("top_k")).toThrow(/top_k does not take 0 buffers and 1 scalars/);
  });

  test("each launch sees all of the one before, whether the threads were spinning or asleep", () => {
    const [rows, width, launches] = [13, 16, 300];
    using backend = open({ threads: 7 });
    using rig = new Rig(backend, "chain");
    const picks = {
      buffer: rig.buffer(Int32Array.from({ length: rows }, (_, i) => (i + 1) % rows)),
      offset: 0,
    };
    const g = new Graph();
    const input = g.input(rows, width);
    let out = input;
    for (let i = 0; i < launches; i++) out = g.gather(out, picks, rows);
    g.output(out);
    using program = backend.compile(g);
    for (let run = 0; run < 100; run++) {
      const x = rig.random.normals(rows * width);
      program.write(input, x);
      Bun.sleepSync(run % 4);
      program.run();
      const expected = x.map((_, i) => x[(i + launches * width) % x.length]);
      expect(program.read(out, new Float32Array(x.length))).toEqual(expected);
    }
  });

  test("the caller's floating-point mode is put back after a run", () => {
    using backend = open({ threads: 1 });
    expect(backend.readBandwidth(2 ** 20)).toBeGreaterThan(0);
    const tiny = Float64Array.of(2 ** -1022);
    tiny[0] /= 4;
    expect(new BigUint64Array(tiny.buffer)[0]).toBe(2n ** 50n);
  });

  test("a missing compiler or an unknown architecture is named, with a remedy", () => {
    expect(() => cpuTarget({ compiler: ["no-such-cc"] })).toThrow(/no-such-cc was not found.*set CC/);
    expect(() => cpuTarget({ architecture: "riscv64" })).toThrow(/no kernels for riscv64. Use/);
  });
}

if (availableBackends.includes("cpu")) {
  const supported = factsOf().variants;
  describe("cpu host", () => hostSuite(supported));
  for (const kernels of VARIANTS) {
    if (supported.includes(kernels)) describe(`cpu ${kernels}`, () => variantSuite(kernels));
    else test.skip(`cpu ${kernels}: this processor lacks the instructions`, () => {});
  }
} else {
  test.skip("cpu: left out by MLXFAST_TEST_BACKENDS", () => {});
}
