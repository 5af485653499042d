import { afterEach, beforeEach, describe, expect, test } from "bun:test";
import { existsSync, mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import * as fc from "fast-check";
import { readTuning, tuningPath, writeTuning } from "../../src/backends/metal/tuning-file.ts";
import { defaultChoice } from "../../src/backends/metal/variants.ts";
import { pickVariant, timeInTurn } from "../../src/bench/tune.ts";
import { TUNE_SHAPES } from "../../src/bench/tune-work.ts";
import { ternaryBytes } from "../../src/graph/traffic.ts";
import { buildEmulator } from "../../tools/metal-emulator/build.ts";
import { buildLibraries } from "../../tools/native/build.ts";
import { temporaryDirectory } from "../support/packs.ts";
import { EVERY_VARIANT, emulatorSuite, openEmulator, run, slowSuite } from "./support.ts";

let folder: string;
beforeEach(() => {
  folder = join(temporaryDirectory(), "tuning");
  process.env.BENCH_WORKER_TUNING_DIR = folder;
});
afterEach(() => {
  delete process.env.BENCH_WORKER_TUNING_DIR;
});

describe("the choice", () => {
  const timings = (times) =>
    Object.entries(times).map(([variant, milliseconds]) => ({ variant, milliseconds }));

  test.each([
    ["the fastest", { a: 10, b: 9, c: 8 }, "c"],
    ["the default when it is within the margin", { a: 10, b: 9.9 }, "a"],
    ["the fastest when the default failed its check", { b: 10, c: 9.99 }, "c"],
  ])("is %s", (_, times, chosen) => {
    expect(pickVariant(timings(times), "a")).toBe(chosen);
  });

  test("survives slow first runs, a stall, and a GPU that slows as it heats", () => {
    const cost = { a: 10, b: 10, c: 9 };
    let call = 0;
    const times = timeInTurn(["a", "b", "c"], 9, (variant) => {
      call++;
      return cost[variant] * (1 + call / 40) + (variant === "c" && (call <= 6 || call > 30) ? 1000 : 0);
    });
    expect(pickVariant(times, "a")).toBe("c");
  });

  test("times each variant once a round, and none always first", () => {
    const calls = [];
    timeInTurn(["a", "b", "c"], 1, (variant) => calls.push(variant));
    expect(calls.join("")).toBe("abcbcacab");
  });

  test("streams more weights than any Apple GPU's caches hold", () => {
    const { layer, layers, prefillLayers } = TUNE_SHAPES["27b"];
    const bytes = layer.reduce((sum, { outputs, inputs }) => sum + ternaryBytes(outputs, inputs), 0);
    expect(layers * bytes).toBeGreaterThan(8e8);
    expect(prefillLayers * bytes).toBeGreaterThan(192 * 2 ** 20);
  });
});

describe("the tuning file", () => {
  const device = { name: "Apple M5 Max", system: "Version 26.2", sourceHash: "abc" };
  const choice = { ...defaultChoice(true), "rows-1-2": "wide-32" };
  const stored = () => JSON.parse(readFileSync(writeTuning(device, choice), "utf8"));

  test("is read back by its own GPU alone, and leaves nothing beside it", () => {
    writeTuning(device, choice);
    expect(readTuning(device, true)).toEqual({ choice });
    expect(readTuning({ ...device, name: "Apple M5" }, true)).toEqual({});
    expect(readdirSync(folder)).toEqual(["apple-m5-max.json"]);
  });

  test("may have been saved again as UTF-16 with CRLF", () => {
    const text = JSON.stringify(stored(), null, 1).replaceAll("\n", "\r\n");
    writeFileSync(tuningPath(device), `\ufeff${text}`, "utf16le");
    expect(readTuning(device, true)).toEqual({ choice });
  });

  test.each([
    [{ format: "other" }, "is not a tuning file"],
    [{ padding: "x".repeat(70000) }, "is not a tuning file"],
    [{ version: 2, choice: 7 }, "version 2, from a newer mlxfast"],
    [{ choice: 7 }, "is damaged"],
    [{ name: "Apple M1" }, 'another GPU, "Apple M1"'],
    [{ system: "Version 26.1" }, "another system"],
    [{ sourceHash: "abd" }, "other kernels"],
    [{ choice: { ...choice, prefill: "constructor" } }, 'for prefill ("constructor")'],
    [{ choice: {} }, "for rows-1-2 (missing)"],
  ])("change %# is reported", (change, problem) => {
    writeFileSync(tuningPath(device), JSON.stringify({ ...stored(), ...change }));
    expect(readTuning(device, true)).toEqual({ problem: expect.stringContaining(problem) });
  });

  test("cannot turn on tensor ops that the GPU lacks", () => {
    writeTuning(device, choice);
    expect(readTuning(device, false)).toEqual({ problem: expect.stringContaining("tensor-16x8") });
  });

  test("is reported when cut short or when a byte changes, unless it still says the same", () => {
    const bytes = readFileSync(writeTuning(device, choice));
    const changes = fc.tuple(fc.nat(bytes.length - 3), fc.option(fc.nat(255)));
    const known = new Set(EVERY_VARIANT.map(({ variant }) => variant));
    fc.assert(
      fc.property(changes, ([at, byte]) => {
        writeFileSync(tuningPath(device), byte === null ? bytes.subarray(0, at) : bytes.with(at, byte));
        const { choice: read, problem } = readTuning(device, true);
        if (read) expect(byte !== null && Object.values(read).every((name) => known.has(name))).toBe(true);
        else expect(problem).toContain("mlxfast tune --reset");
      }),
      { seed: 1, numRuns: 200 },
    );
  });

  test("that cannot be reached is reported, and one that cannot be written is an error", () => {
    symlinkSync(folder, folder);
    expect(readTuning(device, true)).toEqual({ problem: expect.stringContaining("cannot be read (ELOOP)") });
    expect(() => writeTuning(device, choice)).toThrow("Set BENCH_WORKER_TUNING_DIR");
  });

  test("that cannot be replaced leaves no partial file", () => {
    mkdirSync(tuningPath(device), { recursive: true });
    expect(() => writeTuning(device, choice)).toThrow("Cannot change");
    expect(readdirSync(folder)).toEqual(["apple-m5-max.json"]);
  });
});

emulatorSuite("opening Metal", () => {
  async function opened(options, choice) {
    using backend = openEmulator(await buildEmulator("library"), options);
    writeTuning(backend.metal, choice);
    const heard = [];
    backend.chooseKernels({ selfTest: false, tuned: true, onPassedOver: (_, reason) => heard.push(reason) });
    return { choice: backend.choice, heard };
  }

  test("takes the stored choice, even one without the tensor ops that it has", async () => {
    const choice = { ...defaultChoice(false), "rows-1-2": "wide-16", attention: "queries-8" };
    expect(await opened("tensor-ops", choice)).toEqual({
      choice,
      heard: ["`mlxfast tune` chose other kernels."],
    });
  });

  test("drops a stored variant that fails its check", async () => {
    const choice = { ...defaultChoice(false), "rows-3-4": "tensor-16x8" };
    expect(await opened("tensor-ops,coarse-tensor-sums", choice)).toEqual({
      choice: defaultChoice(false),
      heard: [expect.stringMatching(/^It failed .* with tensor-16x8/), expect.stringMatching(/^They failed/)],
    });
  });
});

slowSuite("mlxfast tune", () => {
  const mlxfast = (args, options = "") =>
    run(["tools/with-metal-emulator.sh", process.execPath, "src/cli/main.ts", ...args], {
      env: { METAL_EMULATOR_OPTIONS: options },
    });
  const TUNE = ["tune", "--backend", "metal", "--size", "tiny", "--rounds", "1"];
  const path = () => join(folder, "metal-emulator.json");

  test("times every variant, stores what its table chose, and forgets it on --reset", () => {
    const { status, stdout } = mlxfast(TUNE, "tensor-ops");
    expect(status).toBe(0);
    const rows = [...stdout.matchAll(/^(\S+) +(\S+) +[\d.]+ +[\d.]+x *(chosen)?/gm)];
    expect(rows.map((row) => row.slice(1, 3))).toEqual(EVERY_VARIANT.map((v) => [v.family, v.variant]));
    const chosen = Object.fromEntries(rows.filter((row) => row[3]).map((row) => row.slice(1, 3)));
    expect(JSON.parse(readFileSync(path(), "utf8")).choice).toEqual(chosen);

    const doctor = mlxfast(["doctor", "--backend", "metal", "--quick", "--precision", "exact"], "tensor-ops");
    expect(doctor.status).toBe(0);
    expect(doctor.stdout).not.toContain("stored tuning");
    expect(mlxfast([...TUNE, "--reset"]).stdout).toContain(`Removed ${path()}`);
    expect(existsSync(path())).toBe(false);
    expect(mlxfast([...TUNE, "--reset"]).stdout).toContain("There is no");
  });

  test("neither times nor stores a variant that fails its check", () => {
    const { stdout } = mlxfast(TUNE, "tensor-ops,coarse-tensor-sums");
    expect(stdout).toMatch(/^rows-9-16 +failed the self-test .* with tensor-16x4$/m);
    expect(stdout).not.toMatch(/^rows-\S+ +tensor-/m);
    expect(readFileSync(path(), "utf8")).not.toMatch(/"rows-.*tensor/);
  });

  test("has nothing to do on the CPU", async () => {
    await buildLibraries({ only: ["cpu"] });
    const { status, stdout } = mlxfast(["tune", "--backend", "cpu"]);
    expect([status, existsSync(folder)]).toEqual([0, false]);
    expect(stdout).toStartWith("There is nothing to tune on cpu");
  });
});
