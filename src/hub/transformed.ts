// Keeps the weights folder equal to the transform of the pinned target.

import { existsSync, readdirSync, readFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { fingerprint, isDirectory, realPath } from "../util/files.ts";
import { sha256 } from "../util/hashes.ts";
import { BYSTANDERS, checkFolder, FOLDER_RECEIPT, FOLDER_RECEIPT_KIND } from "../util/output-folder.ts";
import { runWithProgress } from "../util/progress.ts";
import { replaceFile } from "../util/replace-file.ts";
import { WEIGHTS_VERSION } from "../weights/metadata.ts";
import { transformJob } from "../weights/transform/transform.ts";
import type { DiskNeed } from "./disk.ts";
import { lockSetup } from "./lock.ts";
import { lockBeside, type Model } from "./models.ts";
import { totalBytes } from "./pins.ts";
import type { SetupContext } from "./provision.ts";

export function modelFilesIn(weights: string): string[] {
  const names = isDirectory(weights) ? readdirSync(weights) : [];
  return names.filter((name) => !BYSTANDERS.includes(name)).sort();
}

/** A line for the folder's receipt. It changes with the pins, with the format, and when anything touches the output. */
function stampOf(target: Model, weights: string): string {
  const output = modelFilesIn(weights).map((name) => [name, fingerprint(join(weights, name))]);
  return `${sha256(JSON.stringify([WEIGHTS_VERSION, target.files, output]))}\n`;
}

function receiptLines(weights: string): string[] {
  const path = join(weights, FOLDER_RECEIPT);
  return existsSync(path) ? readFileSync(path, "utf8").split(/(?<=\n)/) : [];
}

export function isCurrent(target: Model, weights: string): boolean {
  return receiptLines(weights).includes(stampOf(target, weights));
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

/** Makes the transform's refusals before setup has changed anything, if the target is already at hand. */
export async function checkWeights(target: Model, weights: string): Promise<void> {
  const atHand = target.files.every(({ path }) => existsSync(join(target.directory, path)));
  if (!atHand || isCurrent(target, weights)) return;
  await runWithProgress(
    "transform",
    transformJob({ reference: target.directory, output: weights }, checkFolder),
  );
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
  const stamped = [...receiptLines(weights), stampOf(target, weights)].join("");
  replaceFile(join(weights, FOLDER_RECEIPT), stamped, FOLDER_RECEIPT_KIND);
}
