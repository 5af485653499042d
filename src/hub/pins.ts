// The fixtures/*.sha256 format, and checking bytes against a pin.

import { statSync } from "node:fs";
import { z } from "zod";
import { EngineError } from "../util/errors.ts";
import { CHUNK_BYTES } from "../util/files.ts";
import { sha256 } from "../util/hashes.ts";
import { checkJson } from "../util/json-file.ts";
import { withLineFeeds } from "../util/plain-text.ts";

export interface Pin {
  readonly sha256: string;
  readonly bytes: number;
}

export const Commit = z.string().regex(/^[0-9a-f]{40}$/, "a commit is 40 lowercase hex digits");

export interface PinnedFile extends Pin {
  /** Inside its repository. */
  readonly path: string;
}

export const Sha256 = z.string().regex(/^[0-9a-f]{64}$/, "a sha256 is 64 lowercase hex digits");

export const RelativePath = z
  .string()
  .refine((path) => path.split("/").every((step) => !/^\.{0,2}$|\p{Cc}/u.test(step)), {
    error: "it must be relative, with no empty, . or .. step",
  });

const Line = z.object({
  sha256: Sha256,
  bytes: z.string().regex(/^\d+$/, "a size is a whole number").transform(Number),
  path: RelativePath,
});

/** `source` names the text in an error. */
export function parsePins(text: string, source: string): PinnedFile[] {
  const files = new Map<string, PinnedFile>();
  for (const [index, line] of withLineFeeds(text).split("\n").entries()) {
    const [, sha256, bytes, path] = /^(\S*)\s*(\S+)?\s*(.+)?$/.exec(line.trim()) ?? [];
    if (sha256 === "" || sha256?.startsWith("#")) continue;
    const place = `${source}, line ${index + 1}`;
    const file = checkJson({ sha256, bytes, path }, place, Line, "bad_argument");
    if (files.has(file.path)) {
      throw new EngineError("bad_argument", `${place} pins ${file.path} a second time. Keep one line.`);
    }
    files.set(file.path, file);
  }
  if (files.size === 0) throw new EngineError("bad_argument", `${source} pins no file. Restore it.`);
  return [...files.values()];
}

export function formatPins(repository: string, revision: string, files: readonly PinnedFile[]): string {
  const lines = files.map(({ sha256, bytes, path }) => `${sha256} ${bytes} ${path}\n`);
  return `# ${repository} at ${revision}\n# Each line: sha256, bytes, path.\n${lines.join("")}`;
}

export function totalBytes(pins: readonly Pin[]): number {
  return pins.reduce((sum, { bytes }) => sum + bytes, 0);
}

/** The sha256 of the first `bytes` of a file. */
export async function hashFile(path: string, bytes: number): Promise<string> {
  const hasher = new Bun.CryptoHasher("sha256");
  const file = Bun.file(path);
  for (let done = 0; done < bytes; done += CHUNK_BYTES) {
    hasher.update(await file.slice(done, Math.min(done + CHUNK_BYTES, bytes)).bytes());
  }
  return hasher.digest("hex");
}

/** The name of a small file in Git, and so in the hub's listing and in huggingface_hub's cache. */
export function gitHash(content: Uint8Array): string {
  return new Bun.CryptoHasher("sha1").update(`blob ${content.length}\0`).update(content).digest("hex");
}

/** Undefined unless `path` leads to a regular file. */
export function sizeOf(path: string): number | undefined {
  const status = statSync(path, { throwIfNoEntry: false });
  return status?.isFile() ? status.size : undefined;
}

export async function fileMatches(path: string, pin: Pin): Promise<boolean> {
  return sizeOf(path) === pin.bytes && (await hashFile(path, pin.bytes)) === pin.sha256;
}

/** How `content` differs from its pin, in words. The size comes first, since it gives away a cut transfer. */
export function pinFault(content: Uint8Array, pin: Pin): string | undefined {
  if (content.length !== pin.bytes) return `has ${content.length} bytes, but its pin says ${pin.bytes}`;
  const digest = sha256(content);
  return digest === pin.sha256 ? undefined : `has the sha256 ${digest}, but its pin says ${pin.sha256}`;
}
