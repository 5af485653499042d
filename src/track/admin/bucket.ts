// Pinned objects from the track's bucket. Its address is a secret, so no message gives it.

import { existsSync, readFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { basename, join } from "node:path";
import { below, getBytes, type Say } from "../../hub/http.ts";
import { fileMatches, pinFault } from "../../hub/pins.ts";
import { downloadSettings } from "../../hub/settings.ts";
import type { Environment } from "../../util/environment.ts";
import { EngineError, messageOf, refuseArgument } from "../../util/errors.ts";
import { checkReplaceable, type FileKind, replaceFile } from "../../util/replace-file.ts";
import { scratchFolder } from "../../util/scratch.ts";
import type { PoolEntry } from "../fixture.ts";
import type { Track } from "../track.ts";

const KEYS = "R2_ACCESS_KEY_ID and R2_SECRET_ACCESS_KEY";
const LOOPBACK = ["localhost", "127.0.0.1", "[::1]"];
const SIGNATURE_SECONDS = 3600;
const FETCHED: FileKind = { name: "the pinned golden", elsewhere: "pass another --out" };

function hasKeys(env: Environment): boolean {
  return Boolean(env.R2_ACCESS_KEY_ID && env.R2_SECRET_ACCESS_KEY);
}

function endpointOf(env: Environment): { origin: string; bucket: string; prefix: string[] } {
  const form = "https://HOST/BUCKET, as the track's organizer gives it";
  if (!env.R2_BUCKET_ENDPOINT) refuseArgument(`R2_BUCKET_ENDPOINT is not set. Set it to ${form}.`);
  const url = URL.parse(env.R2_BUCKET_ENDPOINT.trim());
  const secure = url?.protocol === "https:" || (url?.protocol === "http:" && LOOPBACK.includes(url.hostname));
  if (!url || !secure || url.search || url.username)
    refuseArgument(`R2_BUCKET_ENDPOINT is malformed. Set it to ${form}.`);
  const [bucket = "", ...prefix] = url.pathname.split("/").filter(Boolean);
  return { origin: url.origin, bucket, prefix };
}

function addressOf(key: string, env: Environment): string {
  const { origin, bucket, prefix } = endpointOf(env);
  const path = [...prefix, key].join("/");
  if (!hasKeys(env)) return below({ url: origin }, bucket ? `${bucket}/${path}` : path).url;
  return new Bun.S3Client({
    endpoint: origin,
    ...(bucket ? { bucket } : { virtualHostedStyle: true }),
    region: "auto",
    accessKeyId: env.R2_ACCESS_KEY_ID,
    secretAccessKey: env.R2_SECRET_ACCESS_KEY,
  }).presign(path, { expiresIn: SIGNATURE_SECONDS });
}

/** Runs the organizer's own `PROGRAM KEY DESTINATION`. */
function runDownloader(program: string, key: string, env: Environment): Buffer {
  using scratch = scratchFolder(tmpdir());
  const path = join(scratch.path, "object");
  try {
    const { exitCode } = Bun.spawnSync([program, key, path], { env, stdio: ["ignore", 2, 2] });
    if (exitCode !== 0 || !existsSync(path)) throw new Error(`it ended with status ${exitCode}`);
    return readFileSync(path);
  } catch (error) {
    refuseArgument(
      `${program} did not fetch ${key}: ${messageOf(error)}. Check MLXFAST_QWEN38_R2_DOWNLOADER.`,
    );
  }
}

async function readObject({ r2_path: key, bytes }: PoolEntry, env: Environment, say: Say): Promise<Buffer> {
  const url = addressOf(key, env);
  const program = env.MLXFAST_QWEN38_R2_DOWNLOADER;
  if (program && hasKeys(env)) return runDownloader(program, key, env);
  const source = {
    url,
    alias: `The bucket's ${key}`,
    accessRemedy: `${hasKeys(env) ? "Check" : "Set"} ${KEYS}.`,
  };
  const settings = { ...downloadSettings(env), offline: false };
  return (await getBytes(source, bytes, { settings, say })).content;
}

async function stage(entry: PoolEntry, path: string, env: Environment, say: Say): Promise<void> {
  if (await fileMatches(path, entry)) return say(`${path} already matches its pin.`);
  checkReplaceable(path, FETCHED);
  const content = await readObject(entry, env, say);
  const fault = pinFault(content, entry);
  if (fault) {
    throw new EngineError(
      "bad_golden",
      `${entry.r2_path} ${fault}. It was not kept. Check the key and the pin.`,
    );
  }
  replaceFile(path, content, FETCHED);
  say(`Fetched ${entry.r2_path} as ${path}`);
}

function hiddenEntries({ timed_prompt_pool, live_golden_speculative }: Track): PoolEntry[] {
  return [...timed_prompt_pool, ...Object.values(live_golden_speculative).flatMap(Object.values<PoolEntry>)];
}

/** One object. The track's hidden goldens are refused, by key and by hash, unless `allowHidden`. */
export async function fetchObject(
  track: Track,
  { entry, path, allowHidden }: { entry: PoolEntry; path: string; allowHidden: boolean },
  env: Environment,
  say: Say,
): Promise<void> {
  const hidden =
    entry.sha256 === track.hidden_correctness_golden?.sha256 ||
    hiddenEntries(track).some(({ r2_path, sha256 }) => r2_path === entry.r2_path || sha256 === entry.sha256);
  if (hidden && !allowHidden) {
    refuseArgument(
      `${entry.r2_path} is one of the track's hidden goldens. An organizer may pass --allow-hidden or --all. ` +
        "For a local run, ./setup.sh fetches the public captures.",
    );
  }
  if (hidden && !hasKeys(env)) refuseArgument(`A hidden golden needs ${KEYS}. Set both.`);
  await stage(entry, path, env, say);
}

/** Every golden that the track pins. Returns how many files that is. */
export async function fetchPinnedSet(
  track: Track,
  directory: string,
  env: Environment,
  say: Say,
): Promise<number> {
  if (!hasKeys(env)) refuseArgument(`--all needs ${KEYS}. Set both.`);
  const entries = new Map<string, PoolEntry>();
  for (const entry of hiddenEntries(track)) {
    const name = basename(entry.r2_path);
    if ((entries.get(name) ?? entry).sha256 !== entry.sha256) {
      refuseArgument(`${track.path} pins ${name} to two different hashes. Correct it.`);
    }
    entries.set(name, entry);
  }
  if (entries.size === 0) refuseArgument(`${track.path} pins no golden yet. Record and pin them first.`);
  const hidden = track.hidden_correctness_golden?.sha256;
  if (hidden && ![...entries.values()].some(({ sha256 }) => sha256 === hidden)) {
    refuseArgument(`${track.path} gives no key for hidden_correctness_golden. Add it to timed_prompt_pool.`);
  }
  for (const [name, entry] of entries) {
    if (!(await fileMatches(join(directory, name), entry))) checkReplaceable(join(directory, name), FETCHED);
  }
  for (const [name, entry] of entries) await stage(entry, join(directory, name), env, say);
  return entries.size;
}
