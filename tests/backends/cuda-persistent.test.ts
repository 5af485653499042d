// CUDA's persistent launch: where it is taken, and on a GPU, that it gives the bits of the separate launches.

import { describe, expect, setDefaultTimeout, spyOn, test } from "bun:test";
import { cudaLowering } from "../../src/backends/cuda/lowering.ts";
import { CUDA_CONSTANTS } from "../../src/backends/cuda/params.ts";
import { findLibrary } from "../../src/backends/libraries.ts";
import { NativeDevice } from "../../src/backends/library.ts";
import { NativeBackend } from "../../src/backends/native-backend.ts";
import { openBackend } from "../../src/backends/open.ts";
import { Rig } from "../../src/graph/conformance/case.ts";
import { layersOf, randomWeights } from "../../src/graph/conformance/layers.ts";
import { checkCase } from "../../src/graph/conformance/suite.ts";
import { Graph, tensor } from "../../src/graph/graph.ts";
import { availableBackends } from "../support/backends.ts";
import { GPUS } from "../support/kernels/gpus.ts";

setDefaultTimeout(600_000);

const LAYERS = 3;
/** The 27B's, and others with stages of every size, fewer tiles than blocks, and more tasks than workers. */
const SHAPES = [
  { mixed: 6144, hidden: 5120, inner: 17408, side: 96, outputs: 48 },
  { mixed: 1024, hidden: 1024, inner: 1024, side: 0, outputs: 16 },
  { mixed: 7168, hidden: 2048, inner: 4096, side: 1, outputs: 9008 },
  { mixed: 2048, hidden: 8192, inner: 3072, side: 5, outputs: 48 },
];
const [LARGE, SMALL] = SHAPES;
/** On so slow a memory, layers of any size are worth the launch. */
const SLOW = { peakBytesPerSecond: 3e10 };

describe("lowering", () => {
  const noData = {
    rotation: () => ({ block: 1024, signs: {} }),
    matrix: (outputs, inputs, gateUp = false) => ({ outputs, inputs, gateUp }),
    norm: () => ({ epsilon: 1e-6 }),
    floats: (count) => ({ bytes: 4 * count }),
  };

  function persistentLaunches({
    gpu = GPUS.H100,
    precision = "fast",
    weights = "2bit",
    rows = 1,
    shape = LARGE,
    use = () => {},
  }) {
    const g = new Graph();
    const record = layersOf(noData, shape, LAYERS);
    use(g, record(g, tensor(rows, shape.mixed), tensor(rows, shape.hidden)));
    const lowered = cudaLowering(gpu, precision, { weights }).lower(g.ops, g.outputs);
    return lowered.flatMap(({ launches }) => launches).filter(({ kernel }) => kernel === "persistent");
  }

  test.each(SHAPES)("each layer of %j has one, which fits an SM beside the delta net", (shape) => {
    const launches = persistentLaunches({ shape, gpu: { ...GPUS.H100, ...SLOW } });
    const { PERSISTENT_STATIC_BYTES, DELTA_TEAM_BYTES } = CUDA_CONSTANTS;
    expect(launches).toHaveLength(LAYERS);
    expect(launches[0].sharedBytes + PERSISTENT_STATIC_BYTES + DELTA_TEAM_BYTES).toBeLessThan(
      GPUS.H100.sharedBytes,
    );
  });

  test.each([
    ["two rows", { rows: 2 }, 0],
    ["a small model", { shape: SMALL }, 0],
    ["exact", { precision: "exact" }, 0],
    ["trits", { weights: "trits" }, 0],
    ["a GPU before Hopper", { gpu: GPUS.A100 }, 0],
    ["fewer SMs than side outputs", { gpu: { ...GPUS.H100, units: 60 } }, 0],
    ["an input that leaves no room for a ring", { shape: { ...LARGE, inner: 65536 } }, 0],
    ["a ragged head", { shape: { ...LARGE, outputs: 50 } }, 2],
    ["a result that the host reads", { use: (g, layers) => g.output(layers[1].middle) }, 2],
    ["a result that a later op reads", { use: (g, layers) => g.topK(layers[0].middle, 1) }, 2],
  ])("launches stay separate for %s", (_, options, count) => {
    expect(persistentLaunches(options)).toHaveLength(count);
  });
});

function isHopper() {
  using device = new NativeDevice(findLibrary("cuda"), 0, "");
  return device.facts().kernels === "sm_90a";
}

describe.skipIf(!(availableBackends.includes("cuda") && isHopper()))("on Hopper", () => {
  /** One row takes the persistent launch, and the first of two must have the same bits. */
  function open(owner, shape, facts = {}) {
    const native = new NativeDevice(findLibrary("cuda"), 0, "");
    const lowering = cudaLowering({ ...native.facts(), ...SLOW, ...facts }, "fast", { weights: "2bit" });
    const backend = owner.use(new NativeBackend("cuda", "fast", native, lowering));
    const rig = new Rig(backend, "layers");
    const record = layersOf(randomWeights(rig), shape, LAYERS);
    const [one, two] = [1, 2].map((rows) => {
      const g = new Graph();
      const inputs = [g.input(rows, shape.mixed), g.input(rows, shape.hidden)];
      for (const { stream, projected, side } of record(g, ...inputs))
        for (const x of [stream, projected, side].filter(Boolean)) g.output(x);
      const program = backend.compile(g, { apart: rows === 1 });
      return {
        program,
        submit(data) {
          for (const [i, x] of inputs.entries()) program.write(x, data[i]);
          program.submit();
        },
        read: () => g.outputs.flatMap((x) => [...program.read(x, new Float32Array(x.width))]),
      };
    });
    expect(one.program.launches).toBe(2 * LAYERS + 1);
    return { one, two, draw: () => [rig.random.normals(shape.mixed), rig.random.normals(shape.hidden)] };
  }

  function expectSameBits({ one, two, draw }, runs) {
    for (let run = 0; run < runs; run++) {
      const data = draw();
      const [alone, first] = [one, two].map((each) => {
        each.submit(data);
        return each.read();
      });
      expect(alone.every(Number.isFinite)).toBe(true);
      expect(alone).toEqual(first);
    }
  }

  test.each(SHAPES)("layers of %j have the bits of separate launches, run after run", (shape) => {
    using owner = new DisposableStack();
    expectSameBits(open(owner, shape), 20);
  });

  test.each([1, 7, 1000])("so they do with %d blocks, which need not run at once", (units) => {
    using owner = new DisposableStack();
    expectSameBits(open(owner, SHAPES[2], { units }), 3);
  });

  test("the doctor's check takes the launch, and passes", () => {
    using backend = openBackend({ backend: "cuda", precision: "fast" });
    using recorded = spyOn(NativeDevice.prototype, "createProgram");
    expect(backend.ownChecks.map((entry) => checkCase(entry, backend).passed)).toEqual([true]);
    expect(recorded.mock.calls.flatMap(([launches]) => launches.map(({ kernel }) => kernel))).toContain(
      "persistent",
    );
  });

  test("two devices that share the GPU both finish", () => {
    using owner = new DisposableStack();
    const devices = [open(owner, SHAPES[3]), open(owner, SHAPES[3])];
    const data = devices[0].draw();
    for (let run = 0; run < 200; run++) for (const { one } of devices) one.submit(data);
    devices[0].two.submit(data);
    const expected = devices[0].two.read();
    expect(devices.map(({ one }) => one.read())).toEqual([expected, expected]);
  });

  test.each([0, 1])("a NaN in input %d with the bits of an unwritten word comes out as NaN", (input) => {
    using owner = new DisposableStack();
    const opened = open(owner, SMALL);
    const data = opened.draw();
    new Uint32Array(data[input].buffer).fill(0xffffffff, 5, 6);
    opened.one.submit(data);
    expect(opened.one.read().every(Number.isNaN)).toBe(true);
    expectSameBits(opened, 1);
  });
});
