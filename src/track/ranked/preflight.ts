// Checks a ranked box, in the track's order, before anything is built or loaded on it.

import { readdirSync, readFileSync } from "node:fs";
import { basename } from "node:path";
import type { Environment } from "../../util/environment.ts";
import { refuseArgument } from "../../util/errors.ts";
import { isDirectory } from "../../util/files.ts";
import { findMacmon, sampleMacmon } from "../judge/machine.ts";
import { outputOf } from "../processes.ts";
import { readTrack, type Track } from "../track.ts";
import { readCalibration } from "./calibration.ts";
import {
  baselineTree,
  calibrationPath,
  checkArmed,
  checkPin,
  goldenFolder,
  hiddenGolden,
  livePrompts,
  stagedGolden,
} from "./ranked.ts";

/** Credentials, and settings that would let a run skip a check. */
const FORBIDDEN = [
  "R2_ACCESS_KEY_ID",
  "R2_SECRET_ACCESS_KEY",
  "MLXFAST_QWEN38_R2_DOWNLOADER",
  "BENCHD_DIST_TOKEN",
  "BENCHD",
  "BENCHCTL",
  "MLXFAST_SKIP_WEIGHTS_DOWNLOAD",
  "SKIP_MODEL_DOWNLOAD",
  "MLXFAST_LOCAL_COOL_GATE",
  "MLXFAST_LOCAL_ALLOW_GOLDEN_DRIFT",
  "MLXFAST_GPU_TEMP_CMD",
  "BENCH_WORKER_RESIDENT_SOCKET",
] as const;
const PLACEHOLDER = "PENDING-ORGANIZER";
const LEAST_CELSIUS = 5;
const FROZEN_SAMPLES = 6;

/** A sensor that is stuck would hold the cool-down gate open for ever. */
function checkThermometer(env: Environment): number {
  const macmon =
    findMacmon(env) ?? refuseArgument("There is no macmon on PATH. Install it, or set MLXFAST_MACMON_BIN.");
  const seen = new Set<number>();
  for (let i = 0; i < FROZEN_SAMPLES; i++) {
    const { celsius } = sampleMacmon(macmon);
    if (celsius <= LEAST_CELSIUS)
      refuseArgument(`${macmon} reads ${celsius} C, which no running GPU is at. Restart the box.`);
    if (seen.add(celsius).size > 1) return celsius;
  }
  return refuseArgument(
    `${macmon} read ${[...seen]} C ${FROZEN_SAMPLES} times running, so its sensor is stuck. Restart the box.`,
  );
}

function checkGoldens(track: Track, folder: string): number {
  if (!isDirectory(folder))
    refuseArgument(`There is no folder ${folder}. Correct MLXFAST_QWEN38_GOLDEN_DIR.`);
  const drafted = Object.values(track.live_golden_speculative).flatMap((pins) => Object.values(pins));
  const pinned = [...track.timed_prompt_pool, ...drafted].map((entry) => stagedGolden(folder, entry));
  for (const file of pinned) checkPin(file);
  const names = new Set(pinned.map(({ path }) => basename(path)));
  const stray = readdirSync(folder).find((name) => name.endsWith(".json") && !names.has(name));
  if (stray) refuseArgument(`${folder} holds ${stray}, which the fixture does not pin. Remove it.`);
  livePrompts(track, folder);
  hiddenGolden(track, folder);
  return names.size;
}

function checkCalibration(track: Track, tree: string, env: Environment): string {
  const path = calibrationPath(env);
  const { track_id: trackId, baseline_reference_commit: commit, live_goldens: prompts } = track;
  const { captured_at, box } = readCalibration(path, { trackId, commit, prompts, box: env.RUNNER_NAME });
  const committed = outputOf(["git", "-C", tree, "show", "-s", "--format=%cI", commit]) ?? "";
  if (!(Date.parse(captured_at) > Date.parse(committed))) {
    refuseArgument(
      `${path} is dated ${captured_at}, not after its commit of ${committed}. Calibrate again with tools/calibrate-box.sh.`,
    );
  }
  return box;
}

/** Yields a line for each check that passes, and throws at the first that does not. */
export function* preflight(root: string, env: Environment): Generator<string> {
  const track = readTrack(root);
  yield `the fixture of ${track.track_id} parses`;
  const set = FORBIDDEN.filter((name) => env[name]);
  if (set.length > 0)
    refuseArgument(`A ranked box may not have ${set.join(", ")} in its environment. Unset each.`);
  yield "no credential or override is set";
  yield `macmon is live, at ${checkThermometer(env).toFixed(1)} C`;
  if (readFileSync(track.path, "utf8").includes(PLACEHOLDER)) {
    refuseArgument(`${track.path} still has a ${PLACEHOLDER} value. Fill it in.`);
  }
  yield "every pin is filled in";
  yield `${checkGoldens(track, goldenFolder(env))} goldens match their pins`;
  checkArmed(track);
  yield "scoring is armed";
  const tree = baselineTree(track, env);
  yield `the reference tree is built, at ${track.baseline_reference_commit}`;
  yield `the calibration of ${checkCalibration(track, tree, env)} is sound`;
}
