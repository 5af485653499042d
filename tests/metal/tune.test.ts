import { afterEach, beforeEach, describe, expect, test } from "bun:test";
import { existsSync, mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import * as fc from "fast-check";
import { readTuning, removeTuning, tuningPath, writeTuning } from "../../src/backends/metal/tuning-file.ts";
import { defaultChoice, FAMILIES, PLAIN_CHOICE, variantsOf } from "../../src/backends/metal/variants.ts";
import { pickVariant, timeInTurn } from "../../src/eval/tune.ts";
import { TUNE_SHAPES } from "../../src/eval/tune-work.ts";
import { ternaryBytes } from "../../src/graph/traffic.ts";
import { buildEmulator } from "../../tools/metal-emulator/build.ts";
import { buildLibraries } from "../../tools/native/build.ts";
import { temporaryDirectory } from "../support/checkpoints.ts";
import { snapshot } from "../support/snapshot.ts";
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

const SAMPLE = JSON.parse(readFileSync(join(import.meta.dir, "../surface/samples/tuning-1.json"), "utf8"));

describe("the tuning file", () => {
  const device = { name: "Apple M5 Max", system: "Version 26.2", sourceHash: "abc" };
  const choice = { ...defaultChoice(true), "rows-1-2": "wide-32" };
  const stored = () => JSON.parse(readFileSync(writeTuning(device, choice).path, "utf8"));
  const refusal = (words) => ({ choice: {}, notes: [["the stored tuning", expect.stringContaining(words)]] });

  function readChanged(change) {
    writeFileSync(tuningPath(device), JSON.stringify({ ...stored(), ...change }));
    return readTuning(device, true);
  }

  test("is read back by its own GPU alone, and has only its receipt beside it", () => {
    writeTuning(device, choice);
    expect(readTuning(device, true)).toEqual({ choice, notes: [] });
    expect(readTuning({ ...device, name: "Apple M5" }, true)).toEqual({ choice: {}, notes: [] });
    expect(readdirSync(folder).sort()).toEqual([".apple-m5-max.json.mlxfast", "apple-m5-max.json"]);
  });

  test("is kept when another takes its place, also if the first release wrote it", () => {
    mkdirSync(folder);
    writeFileSync(tuningPath(device), JSON.stringify(SAMPLE));
    expect(JSON.parse(readFileSync(writeTuning(device, choice).previous, "utf8"))).toEqual(SAMPLE);
    expect(JSON.parse(readFileSync(writeTuning(device, choice).previous, "utf8")).choice).toEqual(choice);
  });

  test.each([
    ["another's file", (path) => writeFileSync(path, "mine")],
    [
      "a link to another's file",
      (path) => {
        writeFileSync(`${path}.mine`, "mine");
        symlinkSync(`${path}.mine`, path);
      },
    ],
    ["an edited tuning", (path) => writeFileSync(path, JSON.stringify({ ...stored(), system: "mine" }))],
  ])("neither replaces nor removes %s", (_name, obstruct) => {
    mkdirSync(folder);
    obstruct(tuningPath(device));
    const before = snapshot(folder);
    expect(() => writeTuning(device, choice)).toThrow("will not be replaced");
    expect(() => removeTuning(device)).toThrow("will not be replaced");
    expect(snapshot(folder)).toEqual(before);
  });

  test("may have been saved again as UTF-16 with CRLF", () => {
    const text = JSON.stringify(stored(), null, 1).replaceAll("\n", "\r\n");
    writeFileSync(tuningPath(device), `\ufeff${text}`, "utf16le");
    expect(readTuning(device, true)).toEqual({ choice, notes: [] });
  });

  test.each([
    [{ format: "other" }, "is not a tuning file"],
    [{ padding: "x".repeat(70000) }, "is not a tuning file"],
    [{ version: 2, choice: 7 }, "version 2, from a newer mlxfast"],
    [{ choice: 7 }, "is damaged"],
    [{ name: "Apple M1" }, 'another GPU, "Apple M1"'],
  ])("is passed over after change %#", (change, words) => {
    expect(readChanged(change)).toEqual(refusal(words));
  });

  test.each([
    [{ system: "Version 26.1" }, /another system, "Version 26.1".*`mlxfast tune`/],
    [{ sourceHash: "abd" }, /other kernels.*`mlxfast tune`/],
    [{ choice: { ...choice, "rows-99": "wide-16" } }, /no kind of work/],
  ])("still applies whole after change %#, with a note", (change, note) => {
    expect(readChanged(change)).toEqual({
      choice,
      notes: [[expect.any(String), expect.stringMatching(note)]],
    });
  });

  test.each(["constructor", "wide-16", 7, undefined])("loses only the entry that is %p", (prefill) => {
    expect(readChanged({ choice: { ...choice, prefill } })).toEqual({
      choice: { ...choice, prefill: undefined },
      notes: [[`the stored tuning's "prefill"`, expect.stringContaining("no such variant")]],
    });
  });

  test("cannot turn on tensor ops that the GPU lacks", () => {
    writeTuning(device, choice);
    const { choice: read, notes } = readTuning(device, false);
    expect(read).toEqual({
      "rows-1-2": "wide-32",
      int8: "none",
      "int8-decode": "none",
      delta: "chunks",
    });
    expect(notes).toHaveLength(9);
  });

  test("gives only variants on offer when it is cut short or a byte changes, and says what it lost", () => {
    const bytes = readFileSync(writeTuning(device, choice).path);
    const changes = fc.tuple(fc.integer({ min: 1, max: bytes.length - 3 }), fc.option(fc.nat(255)));
    fc.assert(
      fc.property(changes, ([at, byte]) => {
        writeFileSync(tuningPath(device), byte === null ? bytes.subarray(0, at) : bytes.with(at, byte));
        const { choice: read, notes } = readTuning(device, true);
        for (const [family, variant] of Object.entries(read))
          expect(variantsOf(family, true)).toContain(variant);
        if (byte === null || Object.keys(read).length < FAMILIES.length) expect(notes).not.toBeEmpty();
      }),
      { seed: 1, numRuns: 200 },
    );
  });

  test("that is empty holds no choice", () => {
    writeFileSync(writeTuning(device, choice).path, "");
    expect(readTuning(device, true)).toEqual({ choice: {}, notes: [] });
  });

  test("that cannot be reached is reported, and one that cannot be written is an error", () => {
    symlinkSync(folder, folder);
    expect(readTuning(device, true)).toEqual(refusal("cannot be read (ELOOP)"));
    expect(() => writeTuning(device, choice)).toThrow("Set BENCH_WORKER_TUNING_DIR");
  });

  test("that cannot be replaced leaves no partial file", () => {
    mkdirSync(tuningPath(device), { recursive: true });
    expect(() => writeTuning(device, choice)).toThrow("is not a regular file");
    expect(readdirSync(folder)).toEqual(["apple-m5-max.json"]);
  });
});

/** Opens a GPU that has the first release's sample as its tuning, or `choice` timed with today's kernels. */
async function opened(options, choice, selfTest = false, precision = "exact") {
  using backend = openEmulator(await buildEmulator("library"), options, "2bit", precision);
  const { path } = writeTuning(backend.metal, choice ?? {});
  if (!choice) writeFileSync(path, JSON.stringify({ ...SAMPLE, name: backend.metal.name }));
  const before = readFileSync(path, "utf8");
  const heard = [];
  backend.chooseKernels({ selfTest, tuned: true, onPassedOver: (...note) => heard.push(note.join(": ")) });
  expect(readFileSync(path, "utf8")).toBe(before);
  return { choice: backend.choice, heard };
}

const AGE = expect.stringMatching(/age: .* other kernels and on another system.* still applies/);

emulatorSuite("opening Metal", () => {
  test("takes the stored choice, even one without the tensor ops that it has", async () => {
    const choice = { ...defaultChoice(false), "rows-1-2": "wide-16", attention: "queries-8" };
    expect(await opened("tensor-ops", choice)).toEqual({
      choice,
      heard: ["Metal's tensor ops: `mlxfast tune` chose other kernels."],
    });
  });

  test("takes an earlier release's tuning, and drops only the variant that fails its check", async () => {
    expect(await opened("tensor-ops,coarse-tensor-sums")).toEqual({
      choice: { ...defaultChoice(true), ...SAMPLE.choice, "rows-3-4": "tensor-bytes-16x8" },
      heard: [AGE, expect.stringMatching(/"rows-3-4": It failed .* with tensor-16x8/)],
    });
  });
});

slowSuite("a stored choice", () => {
  test("of an earlier release applies whole", async () => {
    expect(await opened("tensor-ops", undefined, true)).toEqual({
      choice: { ...defaultChoice(true), ...SAMPLE.choice },
      heard: [AGE],
    });
  });

  test.each([
    ["exact", "none"],
    ["fast", "tensor-128x8"],
  ])("of int8 is, at %s, taken as %s", async (precision, int8) => {
    const stored = { ...PLAIN_CHOICE, int8: "tensor-128x8" };
    expect((await opened("tensor-ops", stored, false, precision)).choice).toEqual({ ...stored, int8 });
  });

  test("keeps its other entries on a GPU without tensor ops", async () => {
    expect(await opened("")).toEqual({
      choice: { ...defaultChoice(false), ...SAMPLE.choice, "rows-3-4": "scalar-16", dense: "reg-24" },
      heard: [AGE, expect.stringContaining('"rows-3-4"'), expect.stringContaining('"dense"')],
    });
  });

  const anyChoice = fc.record(
    Object.fromEntries(FAMILIES.map((family) => [family, fc.constantFrom(...variantsOf(family, true))])),
    { noNullPrototype: true },
  );
  test("passes the self-test in any mix", async () => {
    for (const choice of await fc.sample(anyChoice, { seed: 1, numRuns: 4 }))
      expect((await opened("tensor-ops", choice, true, "fast")).choice).toEqual(choice);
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

    const doctor = mlxfast(
      [
        "doctor",
        "--backend",
        "metal",
        "--quick",
        "--precision",
        "exact",
        "--weights",
        "2bit",
        "--kv-bits",
        "16",
        "--output",
        join(folder, "report"),
      ],
      "tensor-ops",
    );
    expect(doctor.status).toBe(0);
    expect(doctor.stdout).not.toContain("stored tuning");
    const stored = readFileSync(path());
    writeFileSync(path(), "real");
    expect(mlxfast(TUNE).stdout).toContain("stays as it is");
    expect(readFileSync(path(), "utf8")).toBe("real");
    expect(mlxfast([...TUNE, "--reset"]).status).toBe(1);
    writeFileSync(path(), stored);
    expect(mlxfast([...TUNE, "--reset"]).stdout).toContain(`Removed ${path()}`);
    expect(existsSync(path())).toBe(false);
    expect(mlxfast([...TUNE, "--reset"]).stdout).toContain("There is no");
  });

  test("neither times nor stores a variant that fails its check", () => {
    const { stdout } = mlxfast(TUNE, "tensor-ops,coarse-tensor-sums");
    expect(stdout).toMatch(/^rows-9-16 +failed the self-test .* with tensor-16x4$/m);
    expect(stdout).not.toMatch(/^rows-\S+ +tensor-(?!bytes)/m);
    expect(readFileSync(path(), "utf8")).not.toMatch(/"rows-.*tensor-(?!bytes)/);
  });

  test("has nothing to do on the CPU", async () => {
    await buildLibraries({ only: ["cpu"] });
    const { status, stdout } = mlxfast(["tune", "--backend", "cpu"]);
    expect([status, existsSync(folder)]).toEqual([0, false]);
    expect(stdout).toStartWith("There is nothing to tune on cpu");
  });
});
