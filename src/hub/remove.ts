// Takes one model out of the Hugging Face cache, and leaves the cache as huggingface_hub expects it.

import { lstatSync, readdirSync, readFileSync, readlinkSync, rmdirSync, rmSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import type { Environment } from "../util/environment.ts";
import { refuseArgument } from "../util/errors.ts";
import { asWriteFailure, isDirectory } from "../util/files.ts";
import { sha256 } from "../util/hashes.ts";
import { suggestion } from "../util/suggest.ts";
import { type CachedModel, cachedModels, modelsInFolder } from "./cache.ts";
import { releaseNamed } from "./catalogue.ts";
import { matching, parseHubName } from "./hub-name.ts";
import { lmStudioModels } from "./lm-studio.ts";
import { lockSetup } from "./lock.ts";
import { placeOf, VERIFIED_STAMP } from "./models.ts";
import { ollamaModels } from "./ollama.ts";
import { partialPath, resumableBytes } from "./partial-file.ts";
import { gitHash, sizeOf } from "./pins.ts";
import type { SetupContext } from "./provision.ts";
import { type DownloadRecord, pinsOf, recordFor, recordsIn } from "./records.ts";
import { entriesOf, foldersIn } from "./stored.ts";

/** A file up to this size may have been edited by hand, so it is hashed before it is deleted. */
const EDITABLE_BYTES = 32e6;

export interface Removal {
  readonly freedBytes: number;
  /** Files that the user added or changed. */
  readonly kept: readonly string[];
  /** In the store that huggingface_hub shares among repositories, which only it may clear. */
  readonly sharedBytes: number;
}

function cachedNamed(text: string, cached: readonly CachedModel[]): CachedModel[] {
  const exact = cached.filter(({ name }) => name === text || name === releaseNamed(text)?.name);
  const { repository, revision, file } = parseHubName(text) ?? {};
  if (exact.length > 0) return exact;
  const models = cached.filter(
    (model) =>
      model.repository === repository &&
      (!revision || [basename(model.snapshot), ...model.refs].includes(revision)),
  );
  if (!file) return models;
  const files = matching([...new Set(models.flatMap((model) => model.file ?? []))], file);
  return models.filter((model) => model.file && files.includes(model.file));
}

/** Refuses a name that could mean several models, and one that is another program's. */
export function modelToRemove(text: string, env: Environment): CachedModel {
  const cached = cachedModels(env);
  const found = cachedNamed(text, cached);
  if (found.length === 1 || (found.length > 1 && found.every(({ name }) => name === found[0].name)))
    return found[0];
  if (found.length > 1)
    refuseArgument(
      `${text} could mean ${found.map(({ name }) => name).join(", ")}. Name those that should go.`,
    );
  const foreign = [...lmStudioModels(env), ...ollamaModels(env)].find(({ name }) => name === text);
  if (foreign) refuseArgument(`${text} belongs to ${foreign.store}, so it is left alone. Remove it there.`);
  const hint = suggestion(
    text,
    cached.map(({ name }) => name),
  );
  return refuseArgument(
    `The Hugging Face cache has no ${text}.${hint} \`mlxfast list --all\` shows what it has.`,
  );
}

/** The cache's file that `entry` is a link to, if it is one. */
function blobOf(entry: string, blobs: string): string | undefined {
  if (!lstatSync(entry, { throwIfNoEntry: false })?.isSymbolicLink()) return undefined;
  const target = resolve(dirname(entry), readlinkSync(entry));
  return dirname(target) === blobs ? target : undefined;
}

/** A blob is named by its hash. */
function wasEdited(blob: string): boolean {
  if ((sizeOf(blob) ?? Infinity) > EDITABLE_BYTES) return false;
  const content = readFileSync(blob);
  return ![sha256(content), gitHash(content)].includes(basename(blob));
}

/** Returns whether `folder` is gone. Only empty folders go, so nothing of the user's can. */
function pruneEmpty(folder: string): boolean {
  if (!lstatSync(folder, { throwIfNoEntry: false })?.isDirectory()) return !isDirectory(folder);
  const left = readdirSync(folder).filter(
    (name) => !(isDirectory(join(folder, name)) && pruneEmpty(join(folder, name))),
  );
  if (left.length === 0) rmdirSync(folder);
  return left.length === 0;
}

/** What huggingface_hub keeps about a commit whose snapshot is gone. A ref to nothing is corruption to it. */
function forgetCommit(folder: string, { snapshot, refs }: CachedModel): void {
  const commit = basename(snapshot);
  for (const ref of refs) rmSync(join(folder, "refs", ref));
  rmSync(join(folder, "trees", `${commit}.json`), { force: true });
  rmSync(join(folder, ".no_exist", commit), { force: true, recursive: true });
  const parts = ["blobs", "refs", "trees", ".no_exist"].map((name) => pruneEmpty(join(folder, name)));
  const isBare = parts.every(Boolean) && readdirSync(folder).length === 1;
  // It also takes a repository with no `snapshots` for corruption.
  if (isBare) pruneEmpty(folder);
}

function removeFiles(model: CachedModel, others: readonly CachedModel[]): Removal {
  const { snapshot } = model;
  const folder = dirname(dirname(snapshot));
  const blobs = join(folder, "blobs");
  const shared = new Set(others.flatMap((other) => (other.snapshot === snapshot ? other.files : [])));
  const own = model.files.filter((path) => !shared.has(path));
  // Where links are not to be had, the snapshot holds the files themselves and there are no blobs.
  const hasLinks = entriesOf(blobs).length > 0;
  const kept: string[] = [];
  const released = new Set<string>();
  let [freedBytes, sharedBytes] = [0, 0];

  for (const entry of own.map((path) => join(snapshot, path))) {
    const status = lstatSync(entry, { throwIfNoEntry: false });
    const blob = blobOf(entry, blobs);
    if (!status) continue;
    if (blob ? wasEdited(blob) : hasLinks) {
      kept.push(entry);
      continue;
    }
    rmSync(entry);
    if (blob) released.add(blob);
    else freedBytes += status.size;
  }

  const stillPinned = new Set(others.flatMap(({ pins }) => pins.map((pin) => pin.sha256)));
  for (const pin of model.pins.filter((each) => !stillPinned.has(each.sha256))) {
    const blob = join(blobs, pin.sha256);
    freedBytes += resumableBytes(blob, pin);
    rmSync(partialPath(blob, pin), { force: true });
    released.add(blob);
  }
  for (const commit of foldersIn(join(folder, "snapshots"))) {
    const other = join(folder, "snapshots", commit);
    for (const path of new Bun.Glob("**/*").scanSync({ cwd: other, dot: true, onlyFiles: false }))
      released.delete(blobOf(join(other, path), blobs) ?? "");
  }
  for (const blob of released) {
    const bytes = sizeOf(blob) ?? 0;
    if (lstatSync(blob, { throwIfNoEntry: false })?.isSymbolicLink()) sharedBytes += bytes;
    else freedBytes += bytes;
    rmSync(blob, { force: true });
  }

  const isOwn = ({ pins }: DownloadRecord): boolean => pinsOf(pins).some(({ path }) => own.includes(path));
  // With no hub, a copy gets a stamp and no pins.
  for (const { pins, stamp } of [...recordsIn(snapshot).filter(isOwn), recordFor(snapshot, model.file)])
    for (const path of [pins, stamp]) rmSync(path, { force: true });
  if (!model.file) rmSync(join(snapshot, VERIFIED_STAMP), { force: true });
  if (pruneEmpty(snapshot)) forgetCommit(folder, model);
  return { freedBytes, kept, sharedBytes };
}

/** A file that another revision or GGUF uses stays. Waits for any download into the same repository. */
export async function removeCached(model: CachedModel, { env, say }: SetupContext): Promise<Removal> {
  using _lock = await lockSetup(placeOf(model.snapshot, "HF_HOME").lock, model.snapshot, env, say);
  const others = modelsInFolder(dirname(dirname(model.snapshot)), env).filter(
    ({ path }) => path !== model.path,
  );
  try {
    return removeFiles(model, others);
  } catch (error) {
    throw asWriteFailure(model.snapshot, error);
  }
}
