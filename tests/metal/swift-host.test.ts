// The sources of dylib/, built against the stand-in Metal module and loaded by Bun.

import { beforeAll, expect, test } from "bun:test";
import { dirname } from "node:path";
import { buildEmulator } from "../../tools/metal-emulator/build.ts";
import { tinyPackDirectory } from "../support/packs.ts";
import { run, slowSuite } from "./support.ts";

const WITH_SWIFT = "tools/metal-emulator/swift/with-swift.sh";

slowSuite("the Swift host", () => {
  let emulator: string;
  let host: string;
  beforeAll(async () => {
    emulator = await buildEmulator("library");
    const built = run([WITH_SWIFT, "bun", "tools/metal-emulator/swift/build.ts"]);
    if (built.status !== 0) throw new Error(built.stderr);
    host = built.stdout.trim();
  });

  function bun(args, { fault = "", library = host, options = "" } = {}) {
    const env = {
      BENCH_WORKER_LIBRARY_DIR: library,
      METAL_STAND_IN_KERNELS: emulator,
      METAL_EMULATOR_OPTIONS: options,
      METAL_STAND_IN_FAULT: fault,
    };
    return run([WITH_SWIFT, "bun", ...args], { env });
  }

  const tinyRun = (options) => bun(["tests/metal/tiny-run.ts", tinyPackDirectory()], options);
  const doctor = (options) =>
    bun(["src/cli/main.ts", "doctor", "--backend", "metal", "--precision", "exact", "--quick"], options);

  test("runs the tiny model on tensor ops, to the same bits as the emulator's own host", () => {
    const [swift, direct] = [tinyRun(), tinyRun({ library: dirname(emulator), options: "tensor-ops" })];
    expect([swift.stderr, direct.stderr]).toEqual(["", ""]);
    expect(JSON.parse(direct.stdout)).toMatchObject({ device: "Metal emulator (tensor ops)", reasons: [] });
    expect(JSON.parse(swift.stdout)).toEqual({
      ...JSON.parse(direct.stdout),
      device: "Metal stand-in (tensor ops)",
    });
  });

  let withoutTensorOps: object;
  test.each([
    ["no-tensor-units", "Metal stand-in has no tensor units"],
    [
      "no-tensor-compiler",
      "The trial compile failed: they do not compile (program_source:1:1: error: planted)",
    ],
    ["skipped-tensor-ops", "They failed the self-test"],
  ])("a GPU with the fault %s runs on SIMD-group matrices, and says why", (fault, reason) => {
    withoutTensorOps ??= JSON.parse(tinyRun({ library: dirname(emulator) }).stdout);
    expect(JSON.parse(tinyRun({ fault }).stdout)).toEqual({
      ...withoutTensorOps,
      device: "Metal stand-in (simdgroup)",
      reasons: [expect.stringContaining(reason)],
    });
  });

  test("gives doctor its limits and pipelines", () => {
    const { status, stdout } = doctor();
    expect(stdout).toContain("totalBytes: 536870912");
    expect(stdout).toContain("product_tiles_8x8: up to 256 threads, 16384 threadgroup bytes");
    expect(status).toBe(0);
  });

  test.each([
    ["no-device", "can reach no Metal device"],
    ["no-compiler", "do not compile (program_source:1:1: error: planted)"],
    ["wide-simd-groups", "64 threads, not 32. The kernels need an M1"],
    ["few-threads", "needs 256 threads to a threadgroup, but this GPU allows it 128"],
    ["watchdog", "Caused GPU Timeout Error"],
    ["skipped-merge", 'failed the self-test "attention'],
  ])("a GPU with the fault %s gives a message and no tokens", (fault, message) => {
    expect(tinyRun({ fault })).toMatchObject({
      status: 1,
      stdout: "",
      stderr: expect.stringContaining(message),
    });
  });

  test("doctor names the checks that a faulty GPU fails, and goes on", () => {
    const { status, stdout, stderr } = doctor({ fault: "skipped-merge" });
    expect(stdout).toMatch(/FAIL attention, .*\n[\s\S]*ok {3}copy rows/);
    expect(stderr).toMatch(/[1-9] of \d+ checks failed on metal/);
    expect(status).toBe(1);
  });

  test("refuses buffers past the device's limits, and has room again after one is freed", () => {
    const script = `
      import { openBackend } from "./src/backends/open.ts";
      using backend = openBackend({ backend: "metal", precision: "exact", selfTest: false });
      const attempt = (mebibytes) => {
        try { return backend.allocate(mebibytes << 20); } catch (error) { console.log(error.code, error.message); }
      };
      const [, first] = [257, 256, 200, 100].map(attempt);
      first[Symbol.dispose]();
      console.log(attempt(100).bytes);`;
    expect(bun(["-e", script]).stdout.split("\n")).toEqual([
      expect.stringMatching(/^out_of_memory .*its largest buffer is 268435456/),
      expect.stringMatching(/^out_of_memory .*iogpu\.wired_limit_mb/),
      `${100 << 20}`,
      "",
    ]);
  });
});
