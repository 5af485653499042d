// The sources of dylib/, built against the stand-in Metal module and loaded by Bun.

import { beforeAll, expect, test } from "bun:test";
import { readFileSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { defaultChoice } from "../../src/backends/metal/variants.ts";
import { buildEmulator } from "../../tools/metal-emulator/build.ts";
import { temporaryDirectory, tinyCheckpoint } from "../support/checkpoints.ts";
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

  function bun(args, { fault = "", library = host, options = "", more = {} } = {}) {
    const env = {
      BENCH_WORKER_TUNING_DIR: temporaryDirectory(),
      ...more,
      BENCH_WORKER_LIBRARY_DIR: library,
      METAL_STAND_IN_KERNELS: emulator,
      METAL_EMULATOR_OPTIONS: options,
      METAL_STAND_IN_FAULT: fault,
    };
    return run([WITH_SWIFT, "bun", ...args], { env });
  }

  const tinyRun = ({ weights = "2bit", kvBits = "16", ...options } = {}) =>
    bun(["tests/metal/tiny-run.ts", tinyCheckpoint(), weights, kvBits], options);
  const doctor = (options) =>
    bun(
      [
        "src/cli/main.ts",
        "doctor",
        "--backend",
        "metal",
        "--precision",
        "exact",
        "--quick",
        "--output",
        join(temporaryDirectory(), "report"),
        "--weights",
        "2bit",
        "--kv-bits",
        "16",
      ],
      options,
    );

  test("runs the tiny model on tensor ops, to the same bits as the emulator's own host", () => {
    const [swift, direct] = [tinyRun(), tinyRun({ library: dirname(emulator), options: "tensor-ops" })];
    expect([swift.stderr, direct.stderr]).toEqual(["", ""]);
    expect(JSON.parse(direct.stdout)).toMatchObject({ device: "Metal emulator (tensor ops)", reasons: [] });
    expect(JSON.parse(swift.stdout)).toEqual({
      ...JSON.parse(direct.stdout),
      device: "Metal stand-in (tensor ops)",
    });
  });

  test("gives the same logits from trits as from 2-bit codes, with an 8-bit cache that changes them", () => {
    const direct = { library: dirname(emulator), options: "tensor-ops" };
    const [both, kv8, neither] = [{ weights: "trits", kvBits: "8" }, { ...direct, kvBits: "8" }, direct].map(
      (options) => JSON.parse(tinyRun(options).stdout),
    );
    expect(both).toEqual({ ...kv8, device: "Metal stand-in (tensor ops)" });
    expect(kv8.logits).not.toBe(neither.logits);
  });

  /** Prints what a GPU chose, runs `more` on it, and logs what the host asked of Metal. */
  function opened(more = "", { fault = "", tuning = temporaryDirectory(), ...options } = {}) {
    const script = `
      import { openBackend } from "./src/backends/open.ts";
      const reasons = [];
      const onPassedOver = (_, reason) => reasons.push(reason);
      using backend = openBackend({ backend: "metal", precision: "exact", onPassedOver, ...${JSON.stringify(options)} });
      console.log(JSON.stringify({ choice: backend.choice, reasons }));
      ${more}`;
    const { stdout, stderr } = bun(["-e", script], {
      fault,
      more: { METAL_STAND_IN_LOG: "1", BENCH_WORKER_TUNING_DIR: tuning },
    });
    return { ...JSON.parse(stdout), log: stderr.trim().split("\n") };
  }

  test("reopens with one pipeline built, off the efficiency cores, and renews residency while idle", () => {
    const gpu = { fault: "no-tensor-units", tuning: temporaryDirectory() };
    opened("", gpu);
    const { log } = opened(`backend.readBandwidth(1024); console.error("idle"); Bun.sleepSync(2000);`, gpu);
    expect(log.slice(0, 3)).toEqual(["thread user-interactive", "pipeline probe", "residency requested"]);
    expect(log.slice(log.indexOf("idle") + 1)).toContain("residency requested");
    expect(log.filter((line) => line.startsWith("pipeline"))).toHaveLength(1);
  });

  test.each([
    ["no-tensor-units", undefined],
    ["old-system", "They need macOS 26.2 or later."],
    ["no-tensor-trits-compiler", "they do not compile"],
    ["no-tensor-compiler", "they do not compile (program_source:1:1: error: planted)"],
    ["skipped-tensor-ops", "They failed the self-test"],
  ])(
    "a GPU with the fault %s runs on SIMD-group matrices, and says why if it has tensor units",
    (fault, reason) => {
      const trits = fault.includes("trits");
      const { choice, reasons } = opened("", { fault, weights: trits ? "trits" : "2bit" });
      const { attention, verify, dense, quantised } = defaultChoice(trits);
      expect(choice).toEqual({ ...defaultChoice(false), attention, verify, dense, quantised });
      expect(reasons.slice(0, 1)).toEqual(reason ? [expect.stringContaining(reason)] : []);
    },
  );

  test("a tensor kernel that fails gives way to its sibling, and costs no other kind of work its own", () => {
    expect(opened("", { fault: "skipped-tensor-dense" })).toMatchObject({
      choice: { ...defaultChoice(true), dense: "tensor-16" },
      reasons: [expect.stringContaining("with tensor-24")],
    });
  });

  test("a tensor library that does not compile takes no other with it", () => {
    const { prefill, dense } = defaultChoice(false);
    expect(opened("", { fault: "no-tensor-slices" }).choice).toEqual({
      ...defaultChoice(true),
      prefill,
      dense,
    });
  });

  test("runs text without tensor ops to the emulator's bits, though its vision kernels are broken", () => {
    const direct = JSON.parse(tinyRun({ library: dirname(emulator) }).stdout);
    expect(JSON.parse(tinyRun({ fault: "skipped-vision" }).stdout)).toEqual({
      ...direct,
      device: "Metal stand-in (simdgroup)",
    });
  });

  test("gives doctor its limits and pipelines, and passes though an unused variant does not build", () => {
    const { status, stdout } = doctor({ fault: "few-registers" });
    expect(stdout).toContain("attention_prefill_24 does not build (Compute function exceeds");
    expect(stdout).toContain("totalBytes: 536870912");
    expect(stdout).toContain("matmul_tiles_8x8: up to 384 threads, 16384 threadgroup bytes");
    expect(status).toBe(0);
  });

  test.each([
    ["no-device", "can reach no Metal device"],
    ["no-compiler", "do not compile (program_source:1:1: error: planted)"],
    ["wide-simd-groups", "64 threads, not 32. The kernels need an M1"],
    ["few-threads", "needs 256 threads to a threadgroup, but this GPU allows it 128"],
    ["fewer-registers", "delta_net does not build (Compute function exceeds"],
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

  test("trace captures the prefill and four rounds, and replaces no capture", () => {
    const folder = temporaryDirectory();
    const [output, prompt] = [join(folder, "a run.gputrace"), join(folder, "prompt")];
    writeFileSync(prompt, "Hi");
    const trace = (library = host) =>
      bun(
        [
          ...["src/cli/main.ts", "trace", "--synthetic", "tiny", "--backend", "metal", "--serial"],
          ...["--prompt-file", prompt, "--tokens", "5", "--output", output],
        ],
        { library, fault: "no-tensor-units" },
      );
    expect(trace(dirname(emulator)).stderr).toContain("needs Metal on a Mac, not Metal emulator");
    expect(trace()).toMatchObject({ status: 0, stdout: expect.stringContaining("4 rounds") });
    const kernels = readFileSync(join(output, "kernels"), "utf8").split("\n");
    expect(kernels.filter((kernel) => kernel === "embed")).toHaveLength(5);
    expect(trace()).toMatchObject({ status: 1, stderr: expect.stringContaining("replaces nothing") });
  });

  test("a capture that Metal refuses says why", () => {
    const capture = (more) =>
      bun(
        [
          "-e",
          `import { openBackend } from "./src/backends/open.ts";
          openBackend({ backend: "metal", precision: "exact", selfTest: false }).capture("/absent/a.gputrace", () => {});`,
        ],
        { more, fault: "no-tensor-units" },
      ).stderr;
    expect(capture({})).toContain("start it with MTL_CAPTURE_ENABLED=1");
    expect(capture({ MTL_CAPTURE_ENABLED: "1" })).toContain("Metal cannot write /absent/a.gputrace");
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
