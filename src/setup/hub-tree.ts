// Pins the files of a published checkpoint.

import { z } from "zod";
import { sha256 } from "../bench/hashes.ts";
import { parseJson } from "../checkpoint/json-file.ts";
import type { Environment } from "../checkpoint/reference.ts";
import { EngineError } from "../errors.ts";
import { getBytes, nameOf, type Say, type Source } from "./http.ts";
import { below, hubOf, movedTo } from "./models.ts";
import { type PinnedFile, RelativePath, Sha256 } from "./pins.ts";
import { address, downloadSettings } from "./settings.ts";

const MAX_PAGE_BYTES = 64e6;
const NEVER_LOADED = /(^|\/)(\.gitattributes|license(\.md|\.txt)?|notice)$|\.(png|jpe?g|gif|svg|webp)$/i;

const Entry = z.object({
  type: z.string(),
  path: RelativePath,
  size: z.int().nonnegative().default(0),
  lfs: z.object({ oid: Sha256, size: z.int().nonnegative() }).nullish(),
});

export interface Checkpoint {
  readonly repository: string;
  readonly revision: string;
}

/** The hub lists a sha256 for large files only. With `hashSmall` the others are downloaded and hashed. */
export async function pinCheckpoint(
  { repository, revision }: Checkpoint,
  hashSmall: boolean,
  env: Environment,
  say: Say,
): Promise<PinnedFile[]> {
  const hub = hubOf(env);
  const [api, files] = ["HF_API_BASE_URL", "HF_RESOLVE_BASE_URL"].map((name) =>
    movedTo(hub, address(env, name, hub.url)),
  );
  const options = { settings: downloadSettings(env), say };
  const entries: z.infer<typeof Entry>[] = [];
  let url: string | undefined = `${api.url}/api/models/${repository}/tree/${revision}?recursive=true`;
  while (url) {
    const page: Source = movedTo(api, url);
    const { content, headers } = await getBytes(page, MAX_PAGE_BYTES, options);
    entries.push(...parseJson(content, nameOf(page), z.array(Entry), "bad_checkpoint"));
    const next = /<([^>]+)>;\s*rel="next"/.exec(headers.get("link") ?? "")?.[1];
    url = next && new URL(next, page.url).href;
  }

  const wanted = entries.filter(({ type, path }) => type === "file" && !NEVER_LOADED.test(path));
  const small = wanted.filter(({ lfs }) => !lfs).map(({ path }) => path);
  const refuse = (message: string): never => {
    throw new EngineError("bad_checkpoint", message);
  };
  if (wanted.length === 0) refuse(`${repository} has no file to pin at ${revision}. Check both.`);
  if (small.length > 0 && !hashSmall) {
    refuse(`The hub lists no sha256 for ${small.join(", ")}. Pass --hash-non-lfs to download and hash them.`);
  }
  const pins: PinnedFile[] = [];
  for (const { path, size, lfs } of wanted.sort((a, b) => (a.path < b.path ? -1 : 1))) {
    if (lfs) {
      pins.push({ path, bytes: lfs.size, sha256: lfs.oid });
      continue;
    }
    const { content } = await getBytes(
      below(files, `${repository}/resolve/${revision}/${path}`),
      size,
      options,
    );
    if (content.length !== size)
      refuse(`${path} has ${content.length} bytes, not the listed ${size}. Try again.`);
    pins.push({ path, bytes: size, sha256: sha256(content) });
  }
  return pins;
}
