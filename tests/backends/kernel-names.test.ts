// A kernel that no launch names is dead, and a launch that names no kernel fails only on its own hardware.

import { dlopen } from "bun:ffi";
import { expect, test } from "bun:test";
import { fetchHalves } from "../../src/backends/cpu/half.ts";
import { cpuLowering } from "../../src/backends/cpu/lowering.ts";
import { cudaLowering } from "../../src/backends/cuda/lowering.ts";
import { NativeDevice } from "../../src/backends/library.ts";
import { metalLowering } from "../../src/backends/metal/lowering.ts";
import { FAMILIES, variantsOf } from "../../src/backends/metal/variants.ts";
import { NativeBackend } from "../../src/backends/native-backend.ts";
import { WINDOW_HEAD } from "../../src/graph/draft-ops.ts";
import { Graph, tensor } from "../../src/graph/graph.ts";
import { ATTENTION_HEADS, HADAMARD_BLOCKS, KV_BITS } from "../../src/graph/ops.ts";
import { MAX_PREFILL_ROWS, PRECISIONS, WEIGHT_LAYOUTS } from "../../src/graph/tensor.ts";
import { ACTIVATIONS, PATCH_HEADS } from "../../src/graph/vision-ops.ts";
import { backbone } from "../../src/model/model.ts";
import { qwen3_5 } from "../../src/model/qwen3_5.ts";
import { MODEL_CONFIGS } from "../../src/synthetic/sizes.ts";
import { buildEmulator } from "../../tools/metal-emulator/build.ts";
import { buildLibraries } from "../../tools/native/build.ts";
import { CPU_VARIANTS } from "../../tools/native/cpu.ts";
import { emulatorSuite } from "../metal/support.ts";
import { GPUS } from "../support/kernels/gpus.ts";

const { hidden, intermediate, attention, deltaNet } = MODEL_CONFIGS["27b"];
const ROWS = { decode: [1, 2, 3, 4, 8, 16, 24, 32, 64, 256], prefill: [1, 128, 256, 512, 1024] };
/** Of the real drafters' matrices. */
const DENSE_OUTPUTS = [256, 2048, 5120, 14336, 34816];

const norm = { epsilon: 1e-6 };
const heads = { ...attention, gated: true, queryNorm: norm, keyNorm: norm, rope: { pairs: 32 } };
const qkvWidth = 2 * (attention.heads + attention.kvHeads) * attention.headDim;

/** One layer of each kind, with the 27B model's shapes and no data. */
function modelOf(layout, block, foldable) {
  const rotation = { block };
  const outputsOf = { q_proj: qkvWidth, in_proj_qkv: 16384 };
  const linear = (outputs, gateUp) => ({
    format: "ternary",
    matrix: { outputs, inputs: hidden, gateUp, layout, foldable },
    rotation,
  });
  const load = {
    config: MODEL_CONFIGS["27b"],
    attention: heads,
    norm: () => norm,
    floats: () => ({ bytes: 8 * deltaNet.valueHeads * hidden }),
    decayRates: () => ({}),
    linear: (path) => linear(outputsOf[path.split(".").at(-1)] ?? hidden, false),
    gateUp: () => linear(2 * intermediate, true),
  };
  return {
    embedding: { format: "ternary", table: { width: hidden }, rotation },
    layers: [qwen3_5(load, 0), qwen3_5(load, 3)],
  };
}

/** The backbone, and the ops of drafters, sampling and images in the forms that those record. */
function opsOf(phase, rows, layout, packings) {
  const g = new Graph();
  const step = { phase, rowCount: rows, segmentCount: phase === "decode" && rows > 32 ? rows : 1 };
  const x = tensor(rows, hidden);
  for (const bits of KV_BITS) {
    for (const block of HADAMARD_BLOCKS)
      for (const foldable of phase === "prefill" ? [false, true] : [false])
        backbone(
          g,
          modelOf(layout, block, foldable),
          { recurrent: () => ({ journalRows: 3 }), cache: () => ({ bits }) },
          step,
        );
    for (const headDim of ATTENTION_HEADS)
      g.norm(g.attention(step, tensor(rows, qkvWidth), { ...heads, headDim }, { bits }), norm);
  }
  for (const bits of [4, 8, 16])
    for (const outputs of DENSE_OUTPUTS) g.denseMatmul(x, { outputs, inputs: hidden, bits });
  const window = { ...heads, heads: phase === "decode" ? 32 : 0, kvHeads: 8, headDim: WINDOW_HEAD };
  g.windowAttention(step, tensor(rows, (window.heads + 16) * WINDOW_HEAD), window, { ring: {} });
  g.blockConv(g.concat([x]), { coefficients: x }, 0);
  g.chain({ chains: rows, depth: 1, candidates: g.topK(x, 16), features: x, successors: { bytes: 0 } });
  g.accept(x, {}, 1);
  for (const packed of packings) {
    const halves = { outputs: hidden, inputs: hidden, packed };
    g.halfMatmul(g.halfEmbed(step, halves), halves, phase);
  }
  g.sample(x, {});
  for (const activation of ACTIVATIONS)
    g.linear(g.layerNorm(x, norm), { biases: { bytes: 4 * 4304 }, activation });
  for (const headDim of PATCH_HEADS) g.patchAttention(tensor(rows, 3 * headDim), tensor(rows, headDim));
  return g.ops;
}

/** Whether an F16 matrix is packed, and a BF16 one. */
const packingsOf = ({ packsBf16 }) => (packsBf16 ? [false, true] : [false]);

/** Every kernel that is launched under any of `lowerings(precision, options)`, in loading and probing too. */
function launched(lowerings) {
  const names = new Set();
  const note = (launches) => {
    for (const { kernel } of launches) names.add(kernel);
  };
  const device = new Proxy(
    { facts: () => ({}), createProgram: note, profile: () => [1] },
    { get: (given, method) => given[method] ?? (() => {}) },
  );
  for (const weights of WEIGHT_LAYOUTS) {
    const all = PRECISIONS.flatMap((precision) => lowerings(precision, { weights }));
    using backend = new NativeBackend("", "exact", device, all[all.length - 1], { weights });
    backend.loadMatrix({ stacked: [{ outputs: 1, inputs: 1024, readRows: () => {} }] });
    backend.readBandwidth(1024);
    for (const bits of [4, 8]) backend.repackDense?.({ outputs: 1, inputs: 128, bits: 16 }, bits);
    for (const lowering of all)
      note(packingsOf(lowering).map((packed) => lowering.repackHalves({}, 32, hidden, packed)));
    for (const lowering of all)
      for (const [phase, counts] of Object.entries(ROWS))
        for (const rows of counts) {
          const ops = opsOf(phase, lowering.bucket(rows, phase), weights, packingsOf(lowering));
          const lowered = lowering.lower(ops);
          expect(lowered.map(({ op }) => ops.indexOf(op)).sort((a, b) => a - b)).toEqual([...ops.keys()]);
          expect(lowering.prefillRows).toBeLessThanOrEqual(MAX_PREFILL_ROWS);
          for (const { launches } of lowered) note(launches);
        }
  }
  return [...names].sort();
}

const wanted = process.env.MLXFAST_TEST_BACKENDS?.split(",").includes("cuda") ?? true;
const libraries = await buildLibraries({ only: wanted ? ["cpu", "cuda"] : ["cpu"] });

function kernelsIn(device, variant = "") {
  const { symbols } = dlopen(libraries.get(device), {
    mf_kernel_name: { args: ["buffer", "u32"], returns: "cstring" },
  });
  const nameAt = (index) => String(symbols.mf_kernel_name(Buffer.from(`${variant}\0`), index) ?? "");
  const names = [];
  while (nameAt(names.length)) names.push(nameAt(names.length));
  return names.sort();
}

test.each(Object.keys(CPU_VARIANTS[process.arch]))(
  "the CPU's %s kernels are those that are launched",
  (kernels) => {
    const lowered = launched((precision) =>
      [8, 64].flatMap((units) =>
        [1, 2].map((tableGain) =>
          cpuLowering(
            { kernels, units, amx: kernels === "avx512vnni" && units === 64 },
            precision,
            () => tableGain,
          ),
        ),
      ),
    );
    const fetches = PRECISIONS.flatMap((precision) =>
      packingsOf(cpuLowering({ kernels, units: 8 }, precision)).map(
        (packed) => fetchHalves({ outputs: 1, inputs: 64, packed }, {}, precision).kernel,
      ),
    );
    expect([...lowered, ...fetches].sort()).toEqual(kernelsIn("cpu", kernels));
  },
);

test.if(libraries.has("cuda"))("CUDA's kernels are those that are launched on some GPU (needs nvcc)", () => {
  const gpus = Object.values(GPUS);
  expect(launched((precision, options) => gpus.map((gpu) => cudaLowering(gpu, precision, options)))).toEqual(
    kernelsIn("cuda"),
  );
});

emulatorSuite("Metal", () => {
  test("its kernels are those that are launched under some tuning", async () => {
    // Choice i has variant i of every family that has so many.
    const variants = FAMILIES.map((family) => variantsOf(family, true));
    const choices = Array.from({ length: Math.max(...variants.map(({ length }) => length)) }, (_, i) =>
      Object.fromEntries(FAMILIES.map((family, at) => [family, variants[at][i] ?? variants[at][0]])),
    );
    const lowerings = (precision, options) =>
      precision === "exact" ? choices.map((choice) => metalLowering(() => choice, options)) : [];
    using device = new NativeDevice(await buildEmulator("library"), 0, "tensor-ops");
    expect(launched(lowerings)).toEqual(device.facts().pipelines.toSorted());
  });
});
