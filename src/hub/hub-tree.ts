// Pins the files of a published checkpoint.

import { z } from "zod";
import type { Environment } from "../util/environment.ts";
import { EngineError } from "../util/errors.ts";
import { sha256 } from "../util/hashes.ts";
import { parseJson } from "../util/json-file.ts";
import { below, GATED, getBytes, movedTo, nameOf, type Say, type Source, TransferError } from "./http.ts";
import { hubOf } from "./models.ts";
import { Commit, gitHash, type PinnedFile, RelativePath, Sha256 } from "./pins.ts";
import { address, downloadSettings } from "./settings.ts";

const MAX_PAGE_BYTES = 64e6;
/** What a gated repository lists in place of a hash, for those who have not been let in. */
const MASKED = /^\*+$/;
const NEVER_LOADED = /(^|\/)(\.gitattributes|license(\.md|\.txt)?|notice)$|\.(png|jpe?g|gif|svg|webp)$/i;

const Entry = z.object({
  type: z.string(),
  path: RelativePath,
  size: z.int().nonnegative().default(0),
  /** Git's hash of a small file. */
  oid: z.string().optional(),
  lfs: z.object({ oid: z.union([Sha256, z.string().regex(MASKED)]), size: z.int().nonnegative() }).nullish(),
});

export type HubFile = z.infer<typeof Entry>;

export interface Revision {
  readonly repository: string;
  readonly revision: string;
}

function refuse(message: string): never {
  throw new EngineError("bad_checkpoint", message);
}

function endpoint(env: Environment, variable: "HF_API_BASE_URL" | "HF_RESOLVE_BASE_URL"): Source {
  const hub = hubOf(env);
  return movedTo(hub, address(env, variable, hub.url));
}

/** The commit that a branch or a tag names. */
export async function commitOf(
  { repository, revision }: Revision,
  env: Environment,
  say: Say,
): Promise<string> {
  const api = below(endpoint(env, "HF_API_BASE_URL"), `api/models/${repository}/revision`);
  const source = { ...api, url: `${api.url}/${encodeURIComponent(revision)}` };
  const { content } = await getBytes(source, MAX_PAGE_BYTES, { settings: downloadSettings(env), say });
  return parseJson(content, nameOf(source), z.object({ sha: Commit }), "bad_checkpoint").sha;
}

/** In the order of their paths. */
export async function listFiles(
  { repository, revision }: Revision,
  env: Environment,
  say: Say,
): Promise<HubFile[]> {
  const api = endpoint(env, "HF_API_BASE_URL");
  const entries: HubFile[] = [];
  let url: string | undefined = `${api.url}/api/models/${repository}/tree/${revision}?recursive=true`;
  const seen = new Set<string>();
  while (url) {
    const page: Source = movedTo(api, url);
    if (seen.has(url)) refuse(`${nameOf(page)} lists its pages in a circle. Set HF_ENDPOINT to another hub.`);
    seen.add(url);
    const { content, headers } = await getBytes(page, MAX_PAGE_BYTES, {
      settings: downloadSettings(env),
      say,
    });
    entries.push(...parseJson(content, nameOf(page), z.array(Entry), "bad_checkpoint"));
    const next = /<([^>]+)>;\s*rel="next"/.exec(headers.get("link") ?? "")?.[1];
    url = next && new URL(next, page.url).href;
  }
  return entries.filter(({ type }) => type === "file").sort((a, b) => (a.path < b.path ? -1 : 1));
}

export function sourceOf({ repository, revision }: Revision, path: string, env: Environment): Source {
  return below(endpoint(env, "HF_RESOLVE_BASE_URL"), `${repository}/resolve/${revision}/${path}`);
}

export function refuseGated({ repository }: Revision, files: readonly HubFile[]): void {
  if (files.some(({ lfs }) => lfs && MASKED.test(lfs.oid)))
    throw new TransferError(`${repository} hides its files' hashes. ${GATED}`);
}

export function matchesListing(content: Uint8Array, { oid }: HubFile): boolean {
  return gitHash(content) === oid;
}

/** A small file, held to the listing's size and Git hash. */
export async function fetchListed(
  checkpoint: Revision,
  file: HubFile,
  env: Environment,
  say: Say,
): Promise<Buffer> {
  const { path, size } = file;
  const source = sourceOf(checkpoint, path, env);
  const { content } = await getBytes(source, size, { settings: downloadSettings(env), say });
  if (content.length !== size)
    refuse(`${path} has ${content.length} bytes, not the listed ${size}. Try again.`);
  if (!file.lfs && file.oid && !matchesListing(content, file))
    refuse(
      `${nameOf(source)} differs from the hash that the hub lists for it. Try again, or check HF_ENDPOINT.`,
    );
  return content;
}

/** The hub lists a sha256 for large files only. The others are hashed as `contentOf` gives them. */
export async function pinFiles(
  files: readonly HubFile[],
  contentOf: (file: HubFile) => Promise<Uint8Array>,
): Promise<PinnedFile[]> {
  const pins: PinnedFile[] = [];
  for (const file of files) {
    const { path, size, lfs } = file;
    pins.push({ path, bytes: lfs?.size ?? size, sha256: lfs?.oid ?? sha256(await contentOf(file)) });
  }
  return pins;
}

/** Without `hashSmall`, a file for which the hub lists no sha256 is refused. */
export async function pinCheckpoint(
  checkpoint: Revision,
  hashSmall: boolean,
  env: Environment,
  say: Say,
): Promise<PinnedFile[]> {
  const { repository, revision } = checkpoint;
  const wanted = (await listFiles(checkpoint, env, say)).filter(({ path }) => !NEVER_LOADED.test(path));
  const small = wanted.filter(({ lfs }) => !lfs).map(({ path }) => path);
  if (wanted.length === 0) refuse(`${repository} has no file to pin at ${revision}. Check both.`);
  if (small.length > 0 && !hashSmall) {
    refuse(`The hub lists no sha256 for ${small.join(", ")}. Pass --hash-non-lfs to download and hash them.`);
  }
  refuseGated(checkpoint, wanted);
  return pinFiles(wanted, (file) => fetchListed(checkpoint, file, env, say));
}
