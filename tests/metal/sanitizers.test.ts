// A replay fails on any report from its sanitizers, and on any read that differs from the recording by a bit.

import { beforeAll, expect, test } from "bun:test";
import { fusionChecks } from "../../src/backends/metal/checks.ts";
import { defaultChoice } from "../../src/backends/metal/variants.ts";
import { LINEAR_CASES } from "../../src/graph/conformance/linear.ts";
import { ALL_CHECKS, examine } from "../../src/graph/conformance/self-test.ts";
import { buildEmulator } from "../../tools/metal-emulator/build.ts";
import { temporaryDirectory } from "../support/checkpoints.ts";
import { EDGE_CASES } from "./cases.ts";
import { record } from "./recording.ts";
import { EVERY_VARIANT, openEmulator, plantedFiles, run, slowSuite } from "./support.ts";

const CLEAN = { status: 0, stdout: expect.stringMatching(/^[1-9]\d* reads match\n$/), stderr: "" };

function replay(program, trace, options = "") {
  return run([program, trace, `tensor-ops,${options}`], { env: { TSAN_OPTIONS: "halt_on_error=1" } });
}

for (const [name, weights, kvBits, cases] of [
  ["every conformance case, the real widths included,", "2bit", 16, [...ALL_CHECKS, ...EDGE_CASES]],
  ["trits beside 8-bit KV, in every matmul case", "trits", 8, LINEAR_CASES],
]) {
  slowSuite(`${name} and every variant`, () => {
    let trace: string;
    beforeAll(async () => {
      const more = (backend) => {
        backend.readBandwidth(100 * 1024);
        for (const { family, choice } of EVERY_VARIANT)
          expect(backend.faultOf(choice, [family], kvBits)).toBeUndefined();
      };
      trace = await record([...cases, ...fusionChecks(kvBits)], more, weights);
    });

    test("is clean under ASan and UBSan, and gives the same bits with threads in reverse order", async () => {
      expect(replay(await buildEmulator("address"), trace, "reverse-threads")).toEqual(CLEAN);
    });

    test("is clean under TSan", async () => {
      expect(replay(await buildEmulator("thread"), trace)).toEqual(CLEAN);
    });
  });
}

slowSuite("a planted fault", () => {
  const embed = ALL_CHECKS.find(({ name }) => name === "embed");
  const BARRIER = { file: "rotation.h", from: "threadgroup_barrier(mem_flags::mem_threadgroup);" };
  const build = (variant, fault) =>
    buildEmulator(variant, {
      files: plantedFiles({ file: "embed.metal", kept: ["embed.metal"], ...fault }),
      directory: temporaryDirectory(),
    });
  let trace: string;
  beforeAll(async () => {
    trace = await record([embed]);
  });

  test.each([
    ["a missing barrier", "thread", { ...BARRIER, to: "" }, "data race"],
    [
      "a barrier that orders no memory, which leaves the results right",
      "thread",
      { ...BARRIER, to: "threadgroup_barrier(mem_flags::mem_none);" },
      "data race",
    ],
    [
      "a write past a buffer",
      "address",
      { from: "p.width + at)", to: "p.width + at + 4)" },
      "heap-buffer-overflow",
    ],
    [
      "a short threadgroup array",
      "address",
      { from: "[THREADS]", to: "[THREADS - 1]" },
      "global-buffer-overflow",
    ],
    [
      "a misaligned vector",
      "address",
      { from: "p.width + at)", to: "p.width + at + 1)" },
      "misaligned address",
    ],
  ])("%s is caught by its sanitizer", async (_, variant, fault, report) => {
    const result = replay(await build(variant, fault), trace);
    expect(result.stderr).toContain(report);
    expect(result.status).not.toBe(0);
  });

  test.each([
    [
      "between two threads of a full threadgroup",
      "norm_project.metal",
      "\n\n  uint row =",
      /^decode norm .* 1 x/,
    ],
    [
      "before a matrix of floats is loaded",
      "attention.metal",
      "\n  scale_rows<PAGED_HEAD",
      /^attention, .* 0 tokens/,
    ],
  ])("TSan sees a missing barrier %s", async (_, file, after, name) => {
    const kept = [file, "repack.metal", "rotate.metal", "matmul_decode.metal"];
    const program = await build("thread", { file, kept, from: BARRIER.from + after, to: after });
    const calls = await record(ALL_CHECKS.filter((entry) => name.test(entry.name)));
    expect(replay(program, calls).stderr).toContain("data race");
  });

  test("TSan sees a tensor op's operand overwritten before every lane has passed it", async () => {
    const file = "tensor_matmul.metal";
    const from = "matmul.run(inputs, right, sums);\n        simdgroup_barrier(mem_flags::mem_threadgroup);";
    const kept = [file, "repack.metal", "rotate.metal", "matmul_decode.metal"];
    const program = await build("thread", { file, kept, from, to: "matmul.run(inputs, right, sums);" });
    const calls = await record([], (backend) =>
      backend.faultOf({ ...defaultChoice(true), "rows-5-8": "tensor-16x8" }, ["rows-5-8"]),
    );
    expect(replay(program, calls).stderr).toMatch(/data race[\s\S]*global 'tensor_verify_16x8_stages'/);
  });

  test("a result that depends on the order of threadgroups is caught in reverse", async () => {
    const fault = {
      from: "  uint token =",
      to: "  if (group.y == 1) out[2 * p.width] = 0.0f;\n  uint token =",
    };
    const program = await build("address", fault);
    expect(replay(program, trace)).toEqual(CLEAN);
    expect(replay(program, trace, "reverse-threads").stderr).toContain("differs from the recording");
  });

  test.each([
    ["a missing barrier", { ...BARRIER, to: "" }, "not a number"],
    [
      "a barrier that some skip",
      { ...BARRIER, to: `if (simd_index < 4) ${BARRIER.from}` },
      "not every thread",
    ],
    [
      "a shuffle that some skip",
      { from: "  uint token =", to: "  if (lane == 3) return;\n  uint token =" },
      "diverge",
    ],
    [
      "a matrix multiplication that some skip",
      {
        from: "  uint token =",
        to: `  simdgroup_float8x8 tile = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);
  if (lane != 3) simdgroup_multiply(tile, tile, tile);\n  uint token =`,
      },
      "different matrix operations",
    ],
  ])("%s fails on the plain emulator", async (_, fault, detail) => {
    using backend = openEmulator(await build("library", fault));
    expect(examine(embed, backend)).toMatchObject({ passed: false, detail: expect.stringContaining(detail) });
  });

  test("more than 32 KB of threadgroup memory does not build", async () => {
    await expect(build("library", { from: "[THREADS]", to: "[2049]" })).rejects.toThrow("over 32 KB");
  });
});
