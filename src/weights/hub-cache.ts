import { homedir } from "node:os";
import { join } from "node:path";
import type { Environment } from "../util/environment.ts";
import { isDirectory } from "../util/files.ts";

/** huggingface_hub expands a `~` that no shell has. */
export function expandHome(env: Environment, path: string): string {
  return path.replace(/^~(?=\/|$)/, () => env.HOME || homedir());
}

export function hubHome(env: Environment): string {
  return expandHome(env, env.HF_HOME || join(env.XDG_CACHE_HOME || "~/.cache", "huggingface"));
}

/**
 * The Hugging Face cache, after the place where the track's scripts look for it. They know neither XDG_CACHE_HOME
 * nor HUGGINGFACE_HUB_CACHE, so a model that they have fetched is left where it is.
 */
export function hubCaches(env: Environment): [tracks: string, own: string] {
  const cacheOf = (place: Environment): string =>
    expandHome(place, place.HF_HUB_CACHE || place.HUGGINGFACE_HUB_CACHE || join(hubHome(place), "hub"));
  return [cacheOf({ ...env, XDG_CACHE_HOME: "", HUGGINGFACE_HUB_CACHE: "" }), cacheOf(env)];
}

export function repositoryFolder(env: Environment, repository: string): string {
  const [tracks, own] = hubCaches(env).map((cache) =>
    join(cache, `models--${repository.replaceAll("/", "--")}`),
  );
  return isDirectory(tracks) ? tracks : own;
}

export function snapshotOf(env: Environment, repository: string, revision: string): string {
  return join(repositoryFolder(env, repository), "snapshots", revision);
}
