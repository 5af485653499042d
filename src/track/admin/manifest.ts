// benchmark.json, and whether it agrees with the fixture and the tree.

import { accessSync, constants, existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import { readPins } from "../../hub/models.ts";
import { RelativePath } from "../../hub/pins.ts";
import { isWithin } from "../../util/files.ts";
import { quote, readJsonFile } from "../../util/json-file.ts";
import { MANIFEST_FILE, readFixture } from "../track.ts";

/** What measures a submission, and so must lie outside what a submission may edit. */
const TRUSTED = [
  ...[MANIFEST_FILE, "benchmark.sh", "setup.sh", "package.json", "bun.lock"],
  ...[".github", "fixtures", "tools", "src/cli", "src/hub", "src/track", "src/util"],
];

const Count = z.int().positive();
const Positive = z.number().positive();
const Command = z.tuple([z.literal("bash"), z.literal("-c"), z.string()]);

const Manifest = z.strictObject({
  schemaVersion: z.literal(1),
  name: z.string().min(1),
  description: z.string(),
  category: z.string(),
  direction: z.literal("+"),
  trackId: z.string().min(1),
  staticReviewTrackId: z.string(),
  leaderboard: z.strictObject({ namespace: z.string() }),
  commands: z.null(),
  editablePaths: z.array(RelativePath).min(1),
  optionalEditablePaths: z.array(RelativePath),
  editableSurfaceByteBudget: z.strictObject({
    maxTotalBytes: Count,
    maxFileBytes: Count,
    maxGrowthBytes: Count,
    exemptPathMaxBytes: Count,
    exemptPathMaxFileBytes: Count,
  }),
  contractPath: RelativePath,
  setupCommand: Command,
  preSubmitCommand: Command,
  benchmarkCommand: Command,
  runner: z.strictObject({ provider: z.string(), workflow: RelativePath, maxConcurrentWorkflows: Count }),
  scorePath: RelativePath,
  scoreArtifact: z.string(),
  scoring: z.strictObject({
    mode: z.string(),
    formula: z.string(),
    scoredExponents: z.strictObject({ prefillGainExponent: Positive, decodeGainExponent: Positive }),
    scoredBatchSize: Count,
    kvBackend: z.string(),
    pairsPerCohort: Count,
    minPairsPerCohort: Count,
    decodeSpeedupFloor: Positive,
    decodeSpeedupCeiling: Positive,
  }),
});
export type Manifest = z.infer<typeof Manifest>;

/** Keys of benchmark.json, each with the key of the fixture that must hold the same value. */
const TWINS = [
  ["name", "benchmark_name"],
  ["trackId", "track_id"],
  ["staticReviewTrackId", "track_id"],
  ["leaderboard.namespace", "track_id"],
  ["runner.provider", "runner.provider"],
  ["runner.workflow", "runner.workflow"],
  ["scoring.formula", "scoring_semantics.formula"],
  ["scoring.scoredExponents.prefillGainExponent", "scored_exponents.prefill_gain_exponent"],
  ["scoring.scoredExponents.prefillGainExponent", "score_prefill_weight"],
  ["scoring.scoredExponents.decodeGainExponent", "scored_exponents.decode_gain_exponent"],
  ["scoring.scoredExponents.decodeGainExponent", "score_decode_weight"],
  ["scoring.scoredBatchSize", "scored_batch_size"],
  ["scoring.kvBackend", "kv_backend"],
  ["scoring.pairsPerCohort", "official_pairs"],
  ["scoring.minPairsPerCohort", "official_pairs"],
  ["scoring.decodeSpeedupFloor", "decode_speedup_floor"],
] as const;

const PinnedModel = z.looseObject({
  upstream_model_id: z.string(),
  upstream_revision: z.string(),
  manifest_path: RelativePath,
});
const Fixture = z.looseObject({ target: PinnedModel, mtp_head: PinnedModel, dflash_drafter: PinnedModel });

export function readManifest(root: string): Manifest {
  return readJsonFile(join(root, MANIFEST_FILE), Manifest, "bad_argument");
}

function valueAt(object: unknown, key: string): unknown {
  return key
    .split(".")
    .reduce((value, step) => (value as Record<string, unknown> | undefined)?.[step], object);
}

function* fixtureFaults(root: string, manifest: Manifest): Generator<string> {
  const { contractPath } = manifest;
  const fixture = readJsonFile(join(root, contractPath), Fixture, "bad_argument");
  for (const [ours, theirs] of TWINS) {
    const [a, b] = [valueAt(manifest, ours), valueAt(fixture, theirs)];
    if (a !== b) yield `${ours} is ${quote(a)}, but ${theirs} in ${contractPath} is ${quote(b)}.`;
  }
  for (const model of [fixture.target, fixture.mtp_head, fixture.dflash_drafter]) {
    const path = join(root, model.manifest_path);
    readPins(path);
    const text = readFileSync(path, "utf8");
    for (const name of [model.upstream_model_id, model.upstream_revision]) {
      if (!text.includes(name)) yield `${model.manifest_path} does not name ${name}, which the fixture pins.`;
    }
  }
  const track = readFixture(join(root, contractPath));
  if (track.official_scoring_enabled && track.live_goldens.length === 0) {
    yield `${contractPath} enables scoring, but has no live golden.`;
  }
  for (const name of track.live_goldens) {
    const pooled = track.timed_prompt_pool.some(({ r2_path }) => r2_path.endsWith(`/${name}.golden.json`));
    if (!pooled) yield `The live golden ${name} is not in timed_prompt_pool.`;
  }
}

function* pathFaults(root: string, { editablePaths, optionalEditablePaths }: Manifest): Generator<string> {
  for (const [i, path] of editablePaths.entries()) {
    if (!existsSync(join(root, path)) && !optionalEditablePaths.includes(path)) {
      yield `The editable path ${path} does not exist.`;
    }
    const overlaps = (other: string): boolean => isWithin(path, other) || isWithin(other, path);
    const [trusted, earlier] = [TRUSTED.find(overlaps), editablePaths.slice(0, i).find(overlaps)];
    if (trusted) yield `The editable path ${path} overlaps ${trusted}, which a submission may not change.`;
    if (earlier) yield `The editable paths ${earlier} and ${path} overlap.`;
  }
  for (const path of optionalEditablePaths) {
    if (!editablePaths.includes(path)) yield `The optional path ${path} is not in editablePaths.`;
  }
}

function* commandFaults(root: string, manifest: Manifest): Generator<string> {
  for (const key of ["setupCommand", "preSubmitCommand", "benchmarkCommand"] as const) {
    for (const script of manifest[key][2].match(/\.\/[\w./-]+/g) ?? []) {
      try {
        accessSync(join(root, script), constants.X_OK);
      } catch {
        yield `${key} runs ${script}, which is missing or not executable.`;
      }
    }
  }
  const workflow = `.github/workflows/${manifest.runner.workflow}`;
  if (!existsSync(join(root, workflow))) yield `runner.workflow names ${workflow}, which does not exist.`;
  else if (!readFileSync(join(root, workflow), "utf8").includes(manifest.trackId)) {
    yield `${workflow} has no runner label ${manifest.trackId}.`;
  }
}

/** One sentence for each inconsistency. */
export function manifestFaults(root: string, manifest: Manifest): string[] {
  return [fixtureFaults, pathFaults, commandFaults].flatMap((check) => [...check(root, manifest)]);
}
