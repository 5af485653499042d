// The digests that identify a run in its score file.

import { readdirSync, readFileSync, statSync } from "node:fs";
import { join, relative, resolve } from "node:path";
import { CHUNK_BYTES, InputFile } from "../util/files.ts";
import type { Job } from "../util/job.ts";

const NOT_WEIGHTS = [".gitkeep", ".benchmark-source.sha256"];

/** benchd's list, less the folders that only other engines have. */
const HARNESS = ["benchmark.json", "benchmark.sh", "setup.sh", "tools", "README.md", "TASK.md"];

export interface WeightsDigest {
  readonly sha256: string;
  readonly bytes: number;
  readonly files: number;
}

/** The regular files at or below `path`. */
function filesUnder(path: string, keep: (name: string) => boolean = () => true): string[] {
  const status = statSync(path, { throwIfNoEntry: false });
  if (!status?.isDirectory()) return status?.isFile() ? [path] : [];
  return readdirSync(path)
    .filter(keep)
    .flatMap((name) => filesUnder(join(path, name), keep));
}

export function* hashWeights(directory: string): Job<WeightsDigest> {
  const names = filesUnder(directory)
    .map((path) => relative(directory, path))
    .filter((name) => !NOT_WEIGHTS.includes(name))
    .sort();
  const total = names.reduce((sum, name) => sum + statSync(join(directory, name)).size, 0);
  const buffer = new Uint8Array(CHUNK_BYTES);
  const tree = new Bun.CryptoHasher("sha256");
  let done = 0;
  for (const name of names) {
    using file = new InputFile(join(directory, name), "bad_checkpoint");
    const content = new Bun.CryptoHasher("sha256");
    for (const chunk of file.chunks(0, file.size, buffer)) {
      content.update(chunk);
      done += chunk.length;
      yield { done, total };
    }
    tree.update(`${name}\0`).update(content.digest()).update("\0");
  }
  return { sha256: tree.digest("hex"), bytes: total, files: names.length };
}

export function hashHarness(root: string): string {
  const paths = HARNESS.flatMap((name) => filesUnder(resolve(root, name), (entry) => !entry.startsWith(".")));
  const hasher = new Bun.CryptoHasher("sha256");
  for (const path of paths.sort()) hasher.update(path).update(readFileSync(path));
  return hasher.digest("hex");
}
