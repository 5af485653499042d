// What a ranked box stages: the pinned goldens and the reference tree.

import { existsSync, readFileSync } from "node:fs";
import { basename, join, resolve } from "node:path";
import { Commit } from "../../hub/pins.ts";
import type { Environment } from "../../util/environment.ts";
import { refuseArgument } from "../../util/errors.ts";
import { realPath } from "../../util/files.ts";
import { sha256 } from "../../util/hashes.ts";
import { CONFIG_FILE } from "../../weights/config.ts";
import type { PoolEntry } from "../fixture.ts";
import type { GoldenFile, Pairing, PromptFiles } from "../judge/plan.ts";
import { WORKER_PATH } from "../judge/worker-process.ts";
import { headCommit, outputOf } from "../processes.ts";
import { requiredSetting } from "../settings.ts";
import type { Track } from "../track.ts";
import { type Drafting, draftingName } from "../worker/spec.ts";
import { RESIDENT_SCRIPT } from "./legs.ts";

/** What the track's Swift engine needs beside its worker. */
export const METALLIB_FILES = ["mlx.metallib", "mlx.metallib.fingerprint"];

export function checkArmed(track: Track): void {
  if (!track.official_scoring_enabled) {
    refuseArgument(
      `${track.path} has official_scoring_enabled false, so nothing is ranked yet. Use a local mode.`,
    );
  }
}

export function checkNoResident({ BENCH_WORKER_RESIDENT_SOCKET: socket }: Environment): void {
  if (socket?.trim())
    refuseArgument(
      `BENCH_WORKER_RESIDENT_SOCKET is ${socket}, but each leg boots its own resident. Unset it.`,
    );
}

export function baselineCommit(track: Track): string {
  const { baseline_reference_commit: commit } = track;
  if (Commit.safeParse(commit).success) return commit;
  return refuseArgument(
    `${track.path} has "${commit}" as baseline_reference_commit. Give it 40 lowercase hex digits.`,
  );
}

export function goldenFolder(env: Environment): string {
  return resolve(
    requiredSetting(env, "MLXFAST_QWEN38_GOLDEN_DIR", "the folder that tools/fetch-goldens.sh filled"),
  );
}

export function stagedGolden(folder: string, { r2_path, sha256, bytes }: PoolEntry): Required<GoldenFile> {
  return { path: join(folder, basename(r2_path)), pin: { sha256, bytes } };
}

export function checkPin({ path, pin }: GoldenFile): void {
  const remedy = "Stage it with tools/fetch-goldens.sh.";
  if (!existsSync(path)) refuseArgument(`There is no golden at ${path}. ${remedy}`);
  const bytes = readFileSync(path);
  if (pin && bytes.length !== pin.bytes)
    refuseArgument(`${path} has ${bytes.length} bytes, but its pin says ${pin.bytes}. ${remedy}`);
  if (pin && sha256(bytes) !== pin.sha256)
    refuseArgument(`${path} has the sha256 ${sha256(bytes)}, but its pin says ${pin.sha256}. ${remedy}`);
}

/** A drafted candidate has the golden that the fixture pins for its depth. */
export function livePrompts(track: Track, folder: string, drafting?: Drafting): PromptFiles[] {
  const unpinned = (what: string): never => refuseArgument(`${track.path} pins no ${what}. Add its pin.`);
  if (track.live_goldens.length === 0) unpinned("live golden");
  if (track.official_pairs % track.live_goldens.length !== 0) {
    refuseArgument(
      `OFFICIAL-PAIRS-NOT-A-MULTIPLE-OF-GOLDENS: ${track.path} shares ${track.official_pairs} pairs among ` +
        `${track.live_goldens.length} live goldens. Give each the same number.`,
    );
  }
  return track.live_goldens.map((name) => {
    const serial =
      track.timed_prompt_pool.find(({ r2_path }) => basename(r2_path) === `${name}.golden.json`) ??
      unpinned(`${name} in timed_prompt_pool`);
    const key = draftingName(drafting);
    const drafted =
      drafting && (track.live_golden_speculative[key]?.[name] ?? unpinned(`${name} for ${key}`));
    return {
      name,
      control: stagedGolden(folder, serial),
      candidate: stagedGolden(folder, drafted ?? serial),
    };
  });
}

export function hiddenGolden(track: Track, folder: string): GoldenFile | undefined {
  const { hidden_correctness_golden: pin, timed_prompt_pool: pool } = track;
  if (!pin) return undefined;
  const entry = pool.find(({ sha256 }) => sha256 === pin.sha256);
  return stagedGolden(
    folder,
    entry ?? refuseArgument(`The hidden golden of ${track.path} is not in its timed_prompt_pool. Add it.`),
  );
}

/** A built tree with weights. With `commit`, also a git checkout at that commit. */
export function checkReferenceTree(tree: string, commit?: string): void {
  const remedy = "Stage the reference tree with tools/stage-baseline-workspace.sh.";
  if (commit) {
    const top = outputOf(["git", "-C", tree, "rev-parse", "--show-toplevel"]);
    if (!top || realPath(top) !== realPath(tree)) refuseArgument(`${tree} is not a git checkout. ${remedy}`);
    if (headCommit(tree) !== commit)
      refuseArgument(`${tree} is at ${headCommit(tree)}, not ${commit}. ${remedy}`);
  }
  const swift = existsSync(join(tree, "Package.swift")) ? METALLIB_FILES : [];
  const needed = [
    WORKER_PATH,
    ...swift.map((name) => join(WORKER_PATH, "..", name)),
    RESIDENT_SCRIPT,
    join("weights", CONFIG_FILE),
  ];
  const missing = needed.find((name) => !existsSync(join(tree, name)));
  if (missing) refuseArgument(`${tree} has no ${missing}. ${remedy}`);
}

/** The reference tree, at the track's baseline commit. */
export function baselineTree(track: Track, env: Environment): string {
  const tree = resolve(
    requiredSetting(
      env,
      "MLXFAST_BASELINE_WORKSPACE",
      "the tree that tools/stage-baseline-workspace.sh built",
    ),
  );
  checkReferenceTree(tree, baselineCommit(track));
  return tree;
}

export function calibrationPath(env: Environment): string {
  return resolve(
    requiredSetting(env, "MLXFAST_BASELINE_CALIBRATION", "the file that tools/calibrate-box.sh wrote"),
  );
}

/** Makes every refusal of an official run that needs no golden. */
export function officialPairing(track: Track, env: Environment): Pairing {
  const { MLXFAST_NO_SANDBOX: unsandboxed, MLXFAST_USE_RUNTIME_WORKER: worker } = env;
  if (unsandboxed === "1")
    refuseArgument("MLXFAST_NO_SANDBOX is 1, which an official run does not allow. Unset it.");
  if (worker && worker !== "1")
    refuseArgument(`MLXFAST_USE_RUNTIME_WORKER is "${worker}", and an official run needs 1. Unset it.`);
  checkArmed(track);
  checkNoResident(env);
  for (const [name, path] of [
    ["MLXFAST_ENGINE_BIN", WORKER_PATH],
    ["MLXFAST_WEIGHTS_PATH", "weights"],
  ] as const) {
    if (env[name] && realPath(env[name]) !== realPath(path)) {
      refuseArgument(`${name} is ${env[name]}, but an official leg boots this checkout's ${path}. Unset it.`);
    }
  }
  const reference = baselineTree(track, env);
  const calibration = calibrationPath(env);
  if (!existsSync(calibration))
    refuseArgument(`There is no calibration at ${calibration}. Write one with tools/calibrate-box.sh.`);
  return { reference, calibration };
}

/** A local run is paired if it is asked to be, or if a reference tree is named. */
export function localPairing(asked: boolean, env: Environment): Pairing | undefined {
  const [reference, calibration] = [env.MLXFAST_BASELINE_WORKSPACE, env.MLXFAST_BASELINE_CALIBRATION].map(
    (path) => (path ? resolve(path) : undefined),
  );
  if (!asked && !reference) {
    return calibration
      ? refuseArgument(
          "MLXFAST_BASELINE_CALIBRATION is set, but there is no control leg. Set MLXFAST_BASELINE_WORKSPACE, or unset it.",
        )
      : undefined;
  }
  checkNoResident(env);
  if (reference) checkReferenceTree(reference);
  return { reference, calibration };
}
