import { describe, expect, setDefaultTimeout, test } from "bun:test";
import { join } from "node:path";
import { cudaLowering } from "../../src/backends/cuda/lowering.ts";
import { PREFILL_TILES } from "../../src/backends/cuda/matmuls.ts";
import { findLibrary } from "../../src/backends/libraries.ts";
import { NativeDevice } from "../../src/backends/library.ts";
import { NativeBackend } from "../../src/backends/native-backend.ts";
import { Engine } from "../../src/engine/engine.ts";
import { upload } from "../../src/graph/backend.ts";
import { bf16, Rig } from "../../src/graph/conformance/case.ts";
import { DRAFT_CASES } from "../../src/graph/conformance/draft.ts";
import { projectionCase } from "../../src/graph/conformance/linear.ts";
import { checkCase } from "../../src/graph/conformance/suite.ts";
import { Graph, tensor } from "../../src/graph/graph.ts";
import { MAX_DECODE_ROWS, PRECISIONS } from "../../src/graph/tensor.ts";
import { GEOMETRIES } from "../../src/synthetic/sizes.ts";
import { Random } from "../../src/util/random.ts";
import { openCheckpoint } from "../../src/weights/checkpoint.ts";
import { availableBackends } from "../support/backends.ts";
import { CARDS } from "../support/cards.ts";
import { writeSyntheticPack } from "../support/file-jobs.ts";
import { temporaryDirectory } from "../support/packs.ts";

setDefaultTimeout(600_000);

describe("lowering", () => {
  test.each(Object.entries(CARDS))("every matmul fits the shared memory of an %s", (_, card) => {
    for (const precision of PRECISIONS) {
      const lowering = cudaLowering({ name: "", kernels: "", ...card }, precision, { weights: "2bit" });
      const g = new Graph();
      for (const [inputs, block] of [
        [1024, 1024],
        [5120, 1024],
        [6144, 1024],
        [17408, 1024],
        [2560, 512],
        [9728, 1],
      ]) {
        const matrix = { outputs: 5120, inputs, paired: false };
        for (let rows = 1; rows <= MAX_DECODE_ROWS; rows++) {
          g.matmul(g.rotate(tensor(rows, inputs), { block }, "decode"), matrix);
          for (const bits of [4, 8, 16]) g.denseMatmul(tensor(rows, inputs), { ...matrix, bits });
          g.matmul(g.rotate(tensor(16 * rows, inputs), { block }, "prefill"), matrix);
        }
      }
      const sizes = lowering.lower(g.ops).flatMap(({ launches }) => launches.map((l) => l.sharedBytes ?? 0));
      expect(Math.max(...sizes)).toBeLessThanOrEqual(card.sharedBytes - 1024);
    }
  });
});

describe.skipIf(!availableBackends.includes("cuda"))("on a card", () => {
  function open(facts, tiles, precision = "exact", options = "") {
    const native = new NativeDevice(findLibrary("cuda"), 0, options);
    const lowering = cudaLowering({ ...native.facts(), ...facts }, precision, { weights: "2bit" }, tiles);
    return new NativeBackend("cuda", precision, native, lowering);
  }

  let wide = "";
  function widePack() {
    const size = { ...GEOMETRIES["27b"], vocab: 1024, layers: GEOMETRIES["27b"].layers.slice(0, 8) };
    if (!wide) {
      wide = join(temporaryDirectory(), "wide");
      writeSyntheticPack({ size, seed: 1, output: wide });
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

  test.each([1, 7, 40])("a smaller card gives the same bits for %d rows", (rows) => {
    const entry = projectionCase({
      phase: "decode",
      rows,
      inputs: 6144,
      outputs: [700],
      epilogue: "residual",
    });
    using whole = open({});
    using smaller = open({ units: 3, sharedBytes: CARDS["RTX 4090"].sharedBytes });
    expect(entry.run(new Rig(smaller, entry.name))).toEqual(entry.run(new Rig(whole, entry.name)));
  });

  test.each([1, 2, 4])("dense matmuls are right in the tiles that %d multiprocessors get", (units) => {
    using backend = open(units === 2 ? { ...CARDS["RTX 4090"], units } : { units });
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
      const results = [{}, { units: 7, sharedBytes: CARDS["RTX 4090"].sharedBytes }].flatMap((facts) => {
        using backend = open(facts);
        const g = new Graph();
        const matrix = { data: upload(backend, weights), outputs, inputs, bits: 16, paired: true };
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

  // Stages of the ring are refilled only at the real widths, and a fault there showed in one pass of a hundred.
  test.each([1, 8, 17])("a pass of %d rows gives the same bits 2,000 times", (rows) => {
    using backend = open({}, undefined, "fast");
    using pack = openCheckpoint(widePack());
    const engine = new Engine(backend, pack, { maxTentative: rows });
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
    "with options %p, the card goes on working after it runs out of memory",
    (options) => {
      using backend = open({}, undefined, "exact", options);
      expect(() => backend.allocate(2 ** 42)).toThrow(expect.objectContaining({ code: "out_of_memory" }));
      expect(backend.read({ buffer: backend.allocate(8), offset: 4 }, Int32Array.of(7))).toEqual(
        Int32Array.of(0),
      );
    },
  );
});
