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
 * Where the Hugging Face cache keeps a revision of a model. The track's scripts know neither XDG_CACHE_HOME nor
 * HUGGINGFACE_HUB_CACHE, so a model that they have fetched is left where it is.
 */
export function snapshotOf(env: Environment, repository: string, revision: string): string {
  const folderIn = (place: Environment): string => {
    const cache = place.HF_HUB_CACHE || place.HUGGINGFACE_HUB_CACHE || join(hubHome(place), "hub");
    return join(expandHome(place, cache), `models--${repository.replaceAll("/", "--")}`);
  };
  const tracks = folderIn({ ...env, XDG_CACHE_HOME: "", HUGGINGFACE_HUB_CACHE: "" });
  return join(isDirectory(tracks) ? tracks : folderIn(env), "snapshots", revision);
}
