// The three pinned models: where each comes from and where it goes.

import { lstatSync } from "node:fs";
import { basename, dirname, join, resolve } from "node:path";
import targetPins from "../../fixtures/reference_bonsai2_27b_2bit.sha256" with { type: "text" };
import dflashPins from "../../fixtures/reference_bonsai2_27b_dflash2_drafter.sha256" with { type: "text" };
import mtpPins from "../../fixtures/reference_bonsai2_27b_mtp_head_4bit.sha256" with { type: "text" };
import type { Environment } from "../util/environment.ts";
import { EngineError } from "../util/errors.ts";
import { readText } from "../util/plain-text.ts";
import { expandHome, hubHome, snapshotOf } from "../weights/hub-cache.ts";
import { defaultReference, TARGET_REPOSITORY, TARGET_REVISION } from "../weights/reference.ts";
import { bearer, below, movedTo, type Source } from "./http.ts";
import { type PinnedFile, parsePins } from "./pins.ts";
import { address, amount, flag } from "./settings.ts";

export const MODEL_NAMES = ["target", "mtp", "dflash"] as const;
export type ModelName = (typeof MODEL_NAMES)[number];

const MODELS = {
  target: { label: "the target", prefix: "MLXFAST_REFERENCE", pins: targetPins },
  mtp: { label: "the MTP head", prefix: "MLXFAST_MTP_HEAD", pins: mtpPins },
  dflash: { label: "the DFlash drafter", prefix: "MLXFAST_DFLASH_DRAFTER", pins: dflashPins },
} as const;

export interface Published {
  readonly repository: string;
  readonly revision: string;
  /** The file of its pins, which is read unless they are the built-in ones. */
  readonly pinsPath?: string;
  /** The folder of the repository that holds it. */
  readonly folder?: string;
  /** Where a checkout expects the model. By default it is under `reference_weights`, by the repository's name. */
  readonly stagingPath?: string;
}

export const PUBLISHED: Readonly<Record<ModelName, Published>> = {
  target: { repository: TARGET_REPOSITORY, revision: TARGET_REVISION },
  mtp: { repository: "EigenLabs/Qwen3.8-27B-MTP-4bit", revision: "329261c5e0b3f9c233485e682cb3b67b88c20a55" },
  dflash: { repository: "z-lab/Qwen3.8-27B-DFlash2", revision: "50307d4c4cde6860d4eee73e2547cd786fe8e8a4" },
};

export const VERIFIED_STAMP = ".mlxfast-reference-cache.lock";

export interface Model {
  readonly label: string;
  readonly repository: string;
  readonly files: readonly PinnedFile[];
  /** Addresses to which a file's path is appended, in order of preference. */
  readonly bases: readonly Source[];
  readonly directory: string;
  /** The variable that moves `directory`. */
  readonly variable: string;
  /** Set when `directory` is a snapshot of a Hugging Face cache, whose entries are links into this folder. */
  readonly blobs?: string;
  /** Where the tree expects the model. It becomes a link to `directory`. */
  readonly link?: string;
  /** A folder that may already hold the files. */
  readonly localCopy?: string;
  readonly stamp: string;
  readonly lock: string;
  readonly minFreeBytes: number;
}

/** In huggingface_hub's order. `hf auth login` writes the file. */
function hubToken(env: Environment): string | undefined {
  if (flag(env, "HF_HUB_DISABLE_IMPLICIT_TOKEN")) return undefined;
  const given = env.HF_TOKEN?.trim() || env.HUGGING_FACE_HUB_TOKEN?.trim();
  if (given || !(env.HF_TOKEN_PATH || env.HF_HOME || env.HOME)) return given;
  const path = expandHome(env, env.HF_TOKEN_PATH || join(hubHome(env), "token"));
  try {
    return readText(path).trim();
  } catch {
    // A shared cache may hold another user's token, and public models need none.
    return undefined;
  }
}

export function hubOf(env: Environment): Source {
  const token = hubToken(env);
  return {
    url: address(env, "HF_ENDPOINT", "https://huggingface.co"),
    credentials: bearer(token),
    mayBePublic: true,
    // To a stranger the hub answers 401 for a repository that does not exist, too.
    accessRemedy: token
      ? "Check that HF_TOKEN, or the token of `hf auth login`, is valid and may read this repository."
      : "Set HF_TOKEN to a token that may read this repository, or HF_ENDPOINT to a mirror. Check the name too.",
  };
}

/** The target may have an address of its own, with a header of its own. */
function targetBases(env: Environment, hub: Source): Source[] {
  const header = env.MLXFAST_REFERENCE_AUTH_HEADER?.trim();
  const [, name, value] = /^([\w-]+):\s*([ -~]+)$/.exec(header ?? "") ?? [];
  if (header && !name) {
    throw new EngineError(
      "bad_argument",
      'MLXFAST_REFERENCE_AUTH_HEADER is no header. Write it as "Name: value".',
    );
  }
  const first = movedTo(hub, address(env, "MLXFAST_REFERENCE_BASE_URL", hub.url));
  const accessRemedy = "Check MLXFAST_REFERENCE_AUTH_HEADER.";
  const fallback = address(env, "MLXFAST_REFERENCE_FALLBACK_BASE_URL");
  return [
    name ? { ...first, credentials: { [name]: value }, mayBePublic: false, accessRemedy } : first,
    ...(fallback ? [movedTo(hub, fallback)] : []),
  ];
}

export function readPins(path: string): PinnedFile[] {
  return parsePins(readText(path), path);
}

export function locateModel(name: ModelName, env: Environment, pinned = PUBLISHED[name]): Model {
  const { label, prefix, pins } = MODELS[name];
  const isTarget = prefix === MODELS.target.prefix;
  const repository =
    env[isTarget ? (`${prefix}_MODEL_REPO` as const) : (`${prefix}_REPO` as const)] || pinned.repository;
  const revision = env[`${prefix}_REVISION`] || pinned.revision;
  const hub = below(hubOf(env), join(repository, "resolve", revision, pinned.folder ?? ""));
  const isBuiltIn =
    pinned.repository === PUBLISHED[name].repository && pinned.revision === PUBLISHED[name].revision;
  const manifest = env[`${prefix}_MANIFEST_PATH`] || (isBuiltIn ? undefined : pinned.pinsPath);

  const link =
    (isTarget && env.MLXFAST_REFERENCE_COMPAT_LINK) ||
    pinned.stagingPath ||
    join("reference_weights", basename(pinned.repository));
  const staged = lstatSync(link, { throwIfNoEntry: false })?.isDirectory() ? link : undefined;
  const named = isTarget ? defaultReference(env, pinned) : env[`${prefix}_DIR`] || staged;
  const root = resolve(named ?? snapshotOf(env, repository, revision));
  const directory = named ? root : join(root, pinned.folder ?? "");
  return {
    label,
    repository,
    files: manifest ? readPins(manifest) : parsePins(pins, `The built-in pins of ${label}`),
    bases: isTarget ? targetBases(env, hub) : [hub],
    ...placeOf(root, `${prefix}_DIR`),
    directory,
    link,
    localCopy: isTarget ? undefined : env[`${prefix}_REFERENCE_DIR`] || undefined,
    stamp: (isTarget && env.MLXFAST_REFERENCE_CACHE_LOCK_PATH) || join(directory, VERIFIED_STAMP),
    minFreeBytes: 2 ** 30 * amount(env, `${prefix}_MIN_FREE_GIB`, 0),
  };
}

/** `variable` moves a folder that is not in a Hugging Face cache. */
export function placeOf(
  directory: string,
  variable: string,
): Pick<Model, "directory" | "variable" | "blobs" | "lock"> {
  const [, cache, folder] = /^(.*)\/(models--[^/]+)\/snapshots\/[^/]+$/.exec(directory) ?? [];
  if (!folder) return { directory, variable, lock: lockBeside(directory) };
  // huggingface_hub takes a stray entry in `snapshots` for corruption.
  const lock = join(cache, ".locks", folder, "mlxfast-setup.lock");
  return { directory, variable: "HF_HOME", blobs: join(cache, folder, "blobs"), lock };
}

export function lockBeside(directory: string): string {
  return join(dirname(directory), `.${basename(directory)}.mlxfast-setup.lock`);
}
