// Keeps the weights folder equal to the transform of the pinned target.

import { existsSync, readdirSync, readFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { fingerprint, isDirectory } from "../util/files.ts";
import { sha256 } from "../util/hashes.ts";
import { BYSTANDERS, realPath } from "../util/output-folder.ts";
import { runWithProgress } from "../util/progress.ts";
import { replaceFile } from "../util/replace-file.ts";
import { WEIGHTS_VERSION } from "../weights/metadata.ts";
import { transformJob } from "../weights/transform/transform.ts";
import type { DiskNeed } from "./disk.ts";
import { lockSetup } from "./lock.ts";
import { lockBeside, type Model } from "./models.ts";
import { totalBytes } from "./pins.ts";
import type { SetupContext } from "./provision.ts";

/** The one extra file that benchd leaves out of its hash of the weights. */
const SOURCE_STAMP = ".benchmark-source.sha256";

export function modelFilesIn(weights: string): string[] {
  const names = isDirectory(weights) ? readdirSync(weights) : [];
  return names.filter((name) => !BYSTANDERS.includes(name)).sort();
}

/** Changes with the pins, with the format, and when anything touches the output. */
function stampOf(target: Model, weights: string): string {
  const output = modelFilesIn(weights).map((name) => [name, fingerprint(join(weights, name))]);
  return `${sha256(JSON.stringify([WEIGHTS_VERSION, target.files, output]))}\n`;
}

export function isCurrent(target: Model, weights: string): boolean {
  const stamp = join(weights, SOURCE_STAMP);
  return existsSync(stamp) && readFileSync(stamp, "utf8") === stampOf(target, weights);
}

/** An upper bound: the transform leaves out the vision tower. */
export function weightsDiskNeed(target: Model, weights: string): DiskNeed {
  return {
    what: resolve(weights),
    directory: dirname(realPath(weights)),
    bytes: isCurrent(target, weights) ? 0 : totalBytes(target.files),
    variable: "MLXFAST_WEIGHTS_PATH",
  };
}

export async function ensureWeights(
  target: Model,
  weights: string,
  { env, say }: SetupContext,
): Promise<void> {
  if (isCurrent(target, weights)) return;
  using _lock = await lockSetup(lockBeside(realPath(weights)), resolve(weights), env, say);
  if (isCurrent(target, weights)) return;
  say(`Transforming ${target.label} into ${weights}`);
  await runWithProgress("transform", transformJob({ reference: target.directory, output: weights }));
  replaceFile(join(weights, SOURCE_STAMP), stampOf(target, weights));
}
