import { afterEach, beforeAll, beforeEach, expect, test } from "bun:test";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { NativeDevice } from "../../src/backends/library.ts";
import { MetalBackend } from "../../src/backends/metal/backend.ts";
import { PassedChecks } from "../../src/backends/metal/passed-checks.ts";
import { defaultChoice } from "../../src/backends/metal/variants.ts";
import { Rig } from "../../src/graph/conformance/case.ts";
import { projectionCase } from "../../src/graph/conformance/linear.ts";
import { ALL_CHECKS, examine } from "../../src/graph/conformance/self-test.ts";
import { Graph } from "../../src/graph/graph.ts";
import { EngineError } from "../../src/util/errors.ts";
import { buildEmulator } from "../../tools/metal-emulator/build.ts";
import { temporaryDirectory } from "../support/checkpoints.ts";
import { emulatorSuite, slowSuite } from "./support.ts";

let folder: string;
beforeEach(() => {
  folder = temporaryDirectory();
  process.env.BENCH_WORKER_TUNING_DIR = folder;
});
afterEach(() => {
  delete process.env.BENCH_WORKER_TUNING_DIR;
});

/** A GPU that notes each kernel that it is given, and skips those that `skipped` matches. */
class WatchedDevice extends NativeDevice {
  launched = new Set();
  skipped = /^$/;
  full = false;

  createProgram(launches) {
    for (const { kernel } of launches) this.launched.add(kernel);
    return super.createProgram(launches.filter(({ kernel }) => !this.skipped.test(kernel)));
  }

  createBuffer(bytes) {
    if (this.full) throw new EngineError("out_of_memory", "The GPU is full.");
    return super.createBuffer(bytes);
  }
}

let library: string;

function open(fields = {}, options = "") {
  const device = Object.assign(new WatchedDevice(library, 0, options), fields);
  const backend = new MetalBackend("exact", device);
  const heard = [];
  backend.chooseKernels({ selfTest: true, tuned: true, onPassedOver: (what) => heard.push(what) });
  // Choosing among variants runs those that might not work.
  device.launched.clear();
  return { backend, device, heard, [Symbol.dispose]: () => backend[Symbol.dispose]() };
}

function normOf(backend, values) {
  using rig = new Rig(backend, "norm");
  return rig.evaluate({ rows: 1 }, (g, input) => g.norm(input(values), rig.norm(values.length)));
}

function topOf(backend, values) {
  using rig = new Rig(backend, "top");
  return new Int32Array(rig.evaluate({ rows: 1 }, (g, input) => g.topK(input(values), 1)).buffer)[0];
}

const RAMP = Float32Array.from({ length: 128 }, (_, i) => i);

emulatorSuite("a family of kernels", () => {
  beforeAll(async () => {
    library = await buildEmulator("library");
  });

  test("is checked when a program first needs it, and a fault in it stops no other", () => {
    using gpu = open({ skipped: /rms_norm/ });
    expect(gpu.device.launched).toBeEmpty();
    expect(topOf(gpu.backend, RAMP)).toBe(127);
    expect([...gpu.device.launched].sort()).toEqual([
      "accept_drafts",
      "copy_rows",
      "top_k_merge",
      "top_k_slices",
    ]);
    for (const _ of [1, 2])
      expect(() => normOf(gpu.backend, RAMP)).toThrow(/The RMSNorm kernels .* failed the self-test "norm"/);
    expect(topOf(gpu.backend, RAMP)).toBe(127);
  });

  test("is checked without touching the last program's results, or the memory figures", () => {
    using gpu = open();
    const { backend } = gpu;
    const [first, second] = [new Graph(), new Graph()];
    const x = first.input(64, 4096);
    first.output(first.topK(x, 1));
    first.output(x);
    using program = backend.compile(first);
    const values = new Float32Array(x.rows * x.width).fill(7);
    program.write(x, values);
    using rig = new Rig(backend, "norm");
    second.norm(second.input(1, 128), rig.norm(128));
    const { peak } = backend.memory();
    backend.compile(second);
    expect(program.read(x, new Float32Array(values.length)).every((value) => value === 7)).toBe(true);
    expect(backend.memory().peak).toBe(peak);
  });

  test("that could not be checked for want of memory is checked later", () => {
    using gpu = open();
    gpu.device.full = true;
    const g = new Graph();
    g.topK(g.input(1, 128), 1);
    expect(() => gpu.backend.compile(g)).toThrow(expect.objectContaining({ code: "out_of_memory" }));
    gpu.device.full = false;
    expect(topOf(gpu.backend, RAMP)).toBe(127);
  });

  test("that passed is not checked by the next run", () => {
    const checked = [1, 2].map(() => {
      using gpu = open();
      topOf(gpu.backend, RAMP);
      return gpu.device.launched.has("copy_rows");
    });
    expect(checked).toEqual([true, false]);
  });
});

slowSuite("the gates", () => {
  beforeAll(async () => {
    library = await buildEmulator("library");
  });

  test.each([
    [
      /^attention, .* 0 tokens cached, head size 128/,
      /split_head128/,
      "attention (head size 128, 16-bit KV)",
    ],
    [
      /^8-bit KV: attention, .* 0 tokens cached, head size 64/,
      /head64kv8/,
      "attention (head size 64, 8-bit KV)",
    ],
    [/^BF16 embedding/, /half_prefill/, "BF16 and F16 matmul"],
    [/^embed$/, /matmul_(tiles|registers)_24x/, "ternary matmul"],
    [/^delta net/, /delta_net/, "delta net"],
    [/^sample/, /sample_draw/, "sampling"],
    [/^block convolution/, /walk_chain/, "DFlash"],
    [/^a small dense matmul/, /dense4_rows_1/, "drafter matmul"],
    [/^layer norm/i, /patch_attend/, "vision"],
  ])("refuse %p where %p does not run", (name, skipped, family) => {
    using gpu = open({ skipped });
    const entry = ALL_CHECKS.find((check) => name.test(check.name));
    expect(examine(entry, gpu.backend).detail).toStartWith(`The ${family} kernels`);
  });

  test.each([/packed_16/, /packed_96/])(
    "give each row its own attention where %p does not run",
    (skipped) => {
      using broken = open({ skipped });
      using working = open();
      expect([broken.backend.choice.verify, working.backend.choice.verify]).toEqual(["rows", "packed-96"]);
    },
  );

  test.each([/delta_solve/, /delta_chunks/])("scan a prompt row by row where %p does not run", (skipped) => {
    using gpu = open({ skipped });
    expect([gpu.backend.choice.delta, gpu.heard]).toEqual(["serial", ["Metal's chunks for delta"]]);
  });

  test("leave tensor ops that fail at a model's head size, unless a program already attends with them", () => {
    const attend = ({ backend }, headDim) =>
      examine(
        ALL_CHECKS.find(({ name }) =>
          new RegExp(`^attention, .* 0 tokens cached, head size ${headDim}`).test(name),
        ),
        backend,
      );
    using fresh = open({ skipped: /^tensor_attention_packed_head64/ }, "tensor-ops");
    expect(attend(fresh, 64)).toMatchObject({ passed: true });
    expect(fresh.backend.choice).toEqual({
      ...defaultChoice(true),
      attention: "queries-16",
      verify: "packed-96",
    });
    expect(fresh.heard).toEqual(["Metal's tensor ops for attention (head size 64, 16-bit KV)"]);

    using running = open({ skipped: /^tensor_attention_packed_head64/ }, "tensor-ops");
    expect(attend(running, 128)).toMatchObject({ passed: true });
    expect(attend(running, 64).detail).toStartWith("The attention (head size 64, 16-bit KV) kernels");
  });

  test("check a model's own Hadamard block", () => {
    using gpu = open();
    examine(projectionCase({ phase: "decode", rows: 1, inputs: 1024, outputs: [8] }), gpu.backend);
    gpu.device.skipped = /rotate_prefill/;
    const wide = projectionCase({ phase: "decode", rows: 1, inputs: 2048, block: 2048, outputs: [8] });
    expect(examine(wide, gpu.backend).detail).toStartWith("The Hadamard (blocks of 2048) kernels");
  });
});

const GPU = { name: "Apple M5", system: "Version 26.2 (Build 25C56)", sourceHash: "abc" };

test.each([[{ name: "Apple  M5" }], [{ system: "Version 26.2 (Build 25C57)" }], [{ sourceHash: "abd" }]])(
  "a pass is forgotten after the change %p",
  (change) => {
    new PassedChecks(GPU).add("vision");
    expect([GPU, { ...GPU, ...change }].map((gpu) => new PassedChecks(gpu).has("vision"))).toEqual([
      true,
      false,
    ]);
  },
);

test("another's file in the place of the passes vouches for nothing, and is left alone", () => {
  new PassedChecks(GPU).add("vision");
  const path = join(folder, readdirSync(folder)[0]);
  writeFileSync(path, "mine");
  new PassedChecks(GPU).add("vision");
  expect([new PassedChecks(GPU).has("vision"), readFileSync(path, "utf8")]).toEqual([false, "mine"]);
});
