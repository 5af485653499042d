// Holds the editable paths to the byte budget of benchmark.json.

import { lstatSync, readdirSync, type Stats } from "node:fs";
import { join } from "node:path";
import { isWithin } from "../../util/files.ts";
import { gitList } from "./git.ts";
import type { Manifest } from "./manifest.ts";

export interface Surface {
  readonly files: number;
  readonly bytes: number;
  /** One sentence for each breach. */
  readonly faults: readonly string[];
}

function entriesUnder(root: string, path: string): [string, Stats][] {
  const status = lstatSync(join(root, path), { throwIfNoEntry: false });
  if (!status?.isDirectory()) return status ? [[path, status]] : [];
  return readdirSync(join(root, path)).flatMap((name) => entriesUnder(root, join(path, name)));
}

function* changeFaults(root: string, manifest: Manifest, base: string, bytes: number): Generator<string> {
  const isEditable = (path: string): boolean => manifest.editablePaths.some((entry) => isWithin(path, entry));
  const before = gitList(root, "ls-tree", "-r", "--long", "--end-of-options", base)
    .map((line) => /^\S+ \S+ \S+ +(\d+)\t(.*)$/s.exec(line))
    .reduce((sum, entry) => sum + (entry && isEditable(entry[2]) ? Number(entry[1]) : 0), 0);
  const { maxGrowthBytes } = manifest.editableSurfaceByteBudget;
  if (bytes - before > maxGrowthBytes) {
    yield `The editable paths have grown by ${bytes - before} bytes since ${base}, over the limit of ${maxGrowthBytes}.`;
  }
  const changed = [
    ...gitList(root, "diff", "--name-only", "--no-renames", "--end-of-options", base, "--"),
    ...gitList(root, "ls-files", "--others", "--exclude-standard"),
  ];
  for (const path of changed) {
    if (!isEditable(path)) yield `${path} differs from ${base}, but is not an editable path.`;
  }
}

/** With `base`, a commit, it also limits growth since then and refuses changes anywhere else. */
export function measureSurface(root: string, manifest: Manifest, base?: string): Surface {
  const { maxFileBytes, maxTotalBytes } = manifest.editableSurfaceByteBudget;
  const entries = new Map(manifest.editablePaths.flatMap((path) => entriesUnder(root, path)));
  const faults: string[] = [];
  let bytes = 0;
  for (const [path, status] of entries) {
    bytes += status.size;
    if (!status.isFile()) faults.push(`${path} is not a regular file.`);
    if (status.size > maxFileBytes)
      faults.push(`${path} has ${status.size} bytes, over the limit of ${maxFileBytes}.`);
  }
  if (bytes > maxTotalBytes)
    faults.push(`The editable paths hold ${bytes} bytes, over the limit of ${maxTotalBytes}.`);
  if (base !== undefined) faults.push(...changeFaults(root, manifest, base, bytes));
  return { files: entries.size, bytes, faults };
}
