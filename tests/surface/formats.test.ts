// Each sample was written by the first release that had its version. Never rewrite one: a new version adds its own.

import { expect, test } from "bun:test";
import { readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { readTuning } from "../../src/backends/metal/tuning-file.ts";
import { CALIBRATION_VERSION, readCalibration } from "../../src/bench/calibration.ts";
import { GOLDEN_VERSION, readGolden } from "../../src/bench/golden.ts";
import { sha256 } from "../../src/bench/hashes.ts";
import { readParityCase } from "../../src/bench/parity.ts";
import { SCORE_VERSION } from "../../src/bench/score.ts";
import { readBaseline } from "../../src/bench/summary.ts";
import {
  checkWeightsVersion,
  folderMetadata,
  METADATA,
  WEIGHTS_VERSION,
} from "../../src/checkpoint/metadata.ts";
import { openPack } from "../../src/checkpoint/pack.ts";
import { transform } from "../../src/checkpoint/transform.ts";
import { seal, unseal } from "../../src/server/apis/sealed.ts";
import { readPins } from "../../src/setup/models.ts";
import { temporaryDirectory, tinyPackDirectory } from "../support/packs.ts";
import { tableOf } from "./page.ts";

const SAMPLES = join(import.meta.dir, "samples");
const pathOf = (name) => join(SAMPLES, name);
const sample = (name) => JSON.parse(readFileSync(pathOf(name), "utf8"));

function written(content, name = "file.json") {
  const folder = temporaryDirectory();
  writeFileSync(join(folder, name), JSON.stringify(content));
  return { folder, path: join(folder, name) };
}

function openGolden(path) {
  const { model_type, model_provenance } = sample("golden-1.json");
  const lengths = { vocab: 2 ** 20, promptTokens: 16, caseTokens: 129, decodeTokens: 128 };
  return readGolden(path, { modelType: model_type, provenances: [model_provenance], ...lengths }).golden;
}

function openCalibration(path) {
  const { track_id: trackId, reference_commit: commit, box } = sample("calibration-2.json");
  return readCalibration(path, { trackId, commit, box, prompts: ["sample"] });
}

function openTuning(content) {
  const before = process.env.BENCH_WORKER_TUNING_DIR;
  process.env.BENCH_WORKER_TUNING_DIR = written(content, "sample-gpu.json").folder;
  try {
    return readTuning(content, false);
  } finally {
    if (before === undefined) delete process.env.BENCH_WORKER_TUNING_DIR;
    else process.env.BENCH_WORKER_TUNING_DIR = before;
  }
}

test("every version that the page lists has a sample, and the last is the one that the code writes", () => {
  const listed = tableOf("Stored formats");
  const names = Object.entries(listed).flatMap(([format, versions]) =>
    versions.map((version) => `${format.toLowerCase()}-${version}`),
  );
  expect(
    readdirSync(SAMPLES)
      .map((name) => name.split(".")[0])
      .sort(),
  ).toEqual(names.sort());
  expect(
    [listed.Weights, listed.Golden, listed.Calibration, listed.Score, listed.Thinking].map((all) =>
      Number(all.at(-1)),
    ),
  ).toEqual([
    WEIGHTS_VERSION,
    GOLDEN_VERSION,
    CALIBRATION_VERSION,
    SCORE_VERSION,
    Number(/\d+/.exec(seal(""))),
  ]);
});

// The folder is too large to keep. While the transform gives these very bytes, it stands in for the sample. Before
// they change, keep a way to write them here.
test("weights 1 open", () => {
  const output = join(temporaryDirectory(), "weights");
  transform({ reference: tinyPackDirectory(), output });
  const hashes = readdirSync(output).map((name) => [name, sha256(readFileSync(join(output, name)))]);
  using pack = openPack(output);
  expect({ metadata: folderMetadata(output), sha256: Object.fromEntries(hashes) }).toEqual(
    sample("weights-1.json"),
  );
  expect(pack.synthetic).toBe(true);
});

test("golden 1 opens whole", () => {
  expect(openGolden(pathOf("golden-1.json"))).toEqual(sample("golden-1.json"));
});

test.each([1, 2])("calibration %d opens whole", (version) => {
  expect(openCalibration(pathOf(`calibration-${version}.json`))).toEqual(sample("calibration-2.json"));
});

test("tuning 1 opens whole", () => {
  const tuning = sample("tuning-1.json");
  expect(openTuning(tuning)).toEqual({ choice: tuning.choice });
});

test("score 1 opens as a baseline, with its version or, as benchd writes it, without", () => {
  const { metrics } = sample("score-1.json");
  const { prefill_seconds_per_token, decode_seconds_per_token, weights_hash } = metrics;
  for (const path of [
    pathOf("score-1.json"),
    written({ metrics: { ...metrics, format_version: undefined } }).path,
  ])
    expect(readBaseline(path)).toEqual({ prefill_seconds_per_token, decode_seconds_per_token, weights_hash });
});

test("pins 1 open whole", () => {
  expect(readPins(pathOf("pins-1.txt"))).toEqual([
    { sha256: sha256("{}"), bytes: 2, path: "config.json" },
    { sha256: sha256("model"), bytes: 5, path: "a folder/modèle.gguf" },
  ]);
});

test("thinking 1 opens whole", () => {
  expect(unseal(readFileSync(pathOf("thinking-1.txt"), "utf8").trim())).toBe("Seven is prime.\n七 too.");
});

test("a later version is refused as such, whatever else it holds", () => {
  const later = (name, change) => written({ ...sample(name), addition: 1, ...change }).path;
  const upgrade = /version is 99, but this mlxfast reads up to version \d\. Upgrade mlxfast/;
  expect(() => openGolden(later("golden-1.json", { version: 99, cases: null }))).toThrow(upgrade);
  expect(() => readParityCase(later("golden-1.json", { version: 99 }), 1)).toThrow(upgrade);
  expect(() => openCalibration(later("calibration-2.json", { version: 99, box: null }))).toThrow(upgrade);
  expect(() => readBaseline(later("score-1.json", { metrics: { format_version: 99 } }))).toThrow(upgrade);
  expect(() => checkWeightsVersion("model", { [METADATA.weightsVersion]: "99" })).toThrow("Upgrade mlxfast");
  expect(openTuning({ ...sample("tuning-1.json"), version: 99 }).problem).toContain("from a newer mlxfast");
});
