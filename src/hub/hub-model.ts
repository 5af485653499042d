// Any model on the hub, by name, kept in the Hugging Face cache.

import { existsSync, readFileSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import { EngineError } from "../util/errors.ts";
import { isDirectory } from "../util/files.ts";
import { sha256 } from "../util/hashes.ts";
import { replaceFile } from "../util/replace-file.ts";
import { CONFIG_FILE } from "../weights/config.ts";
import { snapshotOf } from "../weights/hub-cache.ts";
import { checkDisks } from "./disk.ts";
import { below, get, TransferError } from "./http.ts";
import { commitOf, listFiles, pinFiles } from "./hub-tree.ts";
import { hubOf, type Model, placeOf, readPins } from "./models.ts";
import { Commit, formatPins, type PinnedFile, RelativePath } from "./pins.ts";
import { diskNeedOf, fetchModel, type SetupContext } from "./provision.ts";
import { downloadSettings } from "./settings.ts";

const HUB_NAME = /^(\w[\w.-]*\/\w[\w.-]*)(?:@([\w./-]+))?(?::(.+))?$/;
const PROBE_SECONDS = 5;
const DEFAULT_REVISION = "main";
const PACK_FILE = /^(mtp\/)?[^/]+\.(json|jinja|safetensors)$/;
/** The GGUF type that loads without being unpacked, with a drafter if it comes with one. */
const PREFERRED = ["PQ2_0-MTP", "PQ2_0", ""];

/** `owner/name`, then `@revision` and `:file` if wanted. */
export interface HubName {
  readonly repository: string;
  readonly revision?: string;
  /** A GGUF file's path, or a part of it that no other has. */
  readonly file?: string;
}

export function parseHubName(text: string): HubName | undefined {
  const [, repository, revision, file] = HUB_NAME.exec(text) ?? [];
  if (!repository || (revision && !RelativePath.safeParse(revision).success)) return undefined;
  return { repository, revision, file };
}

/** Whether the engine could read this file of a pack. */
export function isPackFile({ path }: { readonly path: string }): boolean {
  return PACK_FILE.test(path);
}

const isGguf = (path: string): boolean => /\.gguf$/i.test(path);
const isProjector = (path: string): boolean => /mmproj/i.test(basename(path));

/** The paths that end in `part` as a whole word, and those that hold it anywhere. */
function matching(paths: readonly string[], part: string): string[][] {
  const escaped = RegExp.escape(part);
  return [`(^|[^a-z0-9])${escaped}(\\.gguf)?$`, escaped].map((pattern) =>
    paths.filter((path) => new RegExp(pattern, "i").test(path)),
  );
}

function chooseGguf({ repository, file }: HubName, paths: readonly string[]): string {
  const models = paths.filter((path) => isGguf(path) && !isProjector(path));
  if (models.length === 0) {
    const missing = file ? "GGUF file" : `${CONFIG_FILE} with safetensors, and no GGUF file`;
    throw new EngineError("bad_checkpoint", `${repository} has no ${missing}. Check the name.`);
  }
  const [chosen] =
    (file ? [file] : PREFERRED)
      .flatMap((part) => matching(models, part))
      .find(({ length }) => length === 1) ?? [];
  if (chosen) return chosen;
  const absent = file && matching(models, file).flat().length === 0;
  const fault = absent ? `no GGUF file that matches "${file}"` : "several GGUF files";
  const choices = models.map((path) => `${repository}:${path}`).join(", ");
  throw new EngineError("bad_argument", `${repository} has ${fault}. Choose one of ${choices}.`);
}

/** A pack's files, or else one GGUF and then any vision towers beside it. */
function chooseFiles(name: HubName, paths: readonly string[]): string[] {
  const isPack = paths.includes(CONFIG_FILE) && paths.some((path) => /^[^/]+\.safetensors$/.test(path));
  if (isPack && !name.file) return paths.filter((path) => isPackFile({ path }));
  const model = chooseGguf(name, paths);
  const towers = paths.filter(
    (path) => isGguf(path) && isProjector(path) && dirname(path) === dirname(model),
  );
  const tower = towers.find((path) => /[^b]f16/i.test(path)) ?? towers[0];
  return tower ? [model, tower] : [model];
}

function entryOf(snapshot: string, [first]: readonly string[]): string {
  return isGguf(first) ? join(snapshot, first) : snapshot;
}

/** One short attempt, for a download that nobody should have to wait for in vain. */
export function checkReachable({ bases, files }: Model, { env }: SetupContext): Promise<void> {
  const settings = { ...downloadSettings(env), stallSeconds: PROBE_SECONDS };
  return get(below(bases[0], files[0].path), settings, async () => {});
}

/** Makes the model's folder right, after checking that the disk has room. */
export async function fetchChecked(model: Model, context: SetupContext): Promise<void> {
  checkDisks([diskNeedOf(model)]);
  await fetchModel(model, context);
}

/**
 * Returns a pack's folder or a GGUF's path. A name that was fetched before needs no network, and stays at the
 * commit that the cache has for it. `vet` sees a pack's config.json before its weights are fetched.
 */
export async function fetchHubModel(
  name: HubName,
  context: SetupContext,
  vet?: (directory: string) => void,
): Promise<string> {
  const { env, say } = context;
  const { repository, revision = DEFAULT_REVISION } = name;
  const snapshotAt = (commit: string): string => resolve(snapshotOf(env, repository, commit));
  const reference = join(snapshotAt("any"), "../../refs", revision);
  const isCommit = Commit.safeParse(revision).success;
  const cached = existsSync(reference)
    ? Commit.safeParse(readFileSync(reference, "utf8").trim()).data
    : undefined;
  let commit = isCommit ? revision : cached;

  // Each choice of file has its own pins, and its own stamp.
  const record = (at: string, kind: string): string =>
    join(snapshotAt(at), `.mlxfast-v1-${sha256(name.file ?? "").slice(0, 12)}.${kind}`);
  const modelOf = (at: string, files: readonly PinnedFile[]): Model => ({
    label: basename(repository),
    repository,
    files,
    bases: [below(hubOf(env), `${repository}/resolve/${at}`)],
    ...placeOf(snapshotAt(at), "HF_HOME"),
    stamp: record(at, "verified"),
    minFreeBytes: 0,
  });

  let pins = commit && existsSync(record(commit, "pins")) ? readPins(record(commit, "pins")) : undefined;
  if (!commit || !pins) {
    try {
      commit ??= await commitOf({ repository, revision }, env, say);
      const checkpoint = { repository, revision: commit };
      const listed = await listFiles(checkpoint, env, say);
      const chosen = chooseFiles(
        name,
        listed.map(({ path }) => path),
      );
      const files = chosen.flatMap((wanted) => listed.filter(({ path }) => path === wanted));
      pins = await pinFiles(checkpoint, files, env, say);
    } catch (error) {
      const snapshot = commit && snapshotAt(commit);
      if (!(error instanceof TransferError && snapshot && isDirectory(snapshot))) throw error;
      const present = [...new Bun.Glob("**/*").scanSync({ cwd: snapshot, onlyFiles: false })].sort();
      if (!present.some((path) => /\.(safetensors|gguf)$/i.test(path))) throw error;
      say(`${error.message}\nUsing the copy in the Hugging Face cache, which could not be verified.`);
      return entryOf(snapshot, chooseFiles(name, present));
    }
    const config = pins.filter(({ path }) => path === CONFIG_FILE);
    if (vet && config.length > 0) {
      await fetchModel(modelOf(commit, config), context);
      vet(snapshotAt(commit));
    }
    remember(record(commit, "pins"), formatPins(repository, commit, pins));
    if (!isCommit && !cached) remember(reference, commit);
  }
  await fetchChecked(modelOf(commit, pins), context);
  return entryOf(
    snapshotAt(commit),
    pins.map(({ path }) => path),
  );
}

/** A cache that cannot be written to may still hold the model. The hub is then asked each time. */
function remember(path: string, content: string): void {
  try {
    replaceFile(path, content, {
      name: "a record of a download",
      ours: /^([0-9a-f]{40}\s*$|# \S+ at [0-9a-f]{40}\n)/,
    });
  } catch (error) {
    if (!(error instanceof EngineError)) throw error;
  }
}
