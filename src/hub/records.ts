// What a download by name leaves in a snapshot: the pins of its files, and the stamp that says they were checked.

import { existsSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { isDirectory } from "../util/files.ts";
import { sha256 } from "../util/hashes.ts";
import { readPins } from "./models.ts";
import type { PinnedFile } from "./pins.ts";
import { unlessDamaged } from "./stored.ts";

const PINS_FILE = /^\.mlxfast-v1-([0-9a-f]{12})\.pins$/;

/** Two paths, which need not exist. */
export interface DownloadRecord {
  readonly pins: string;
  readonly stamp: string;
}

function recordWithKey(snapshot: string, key: string): DownloadRecord {
  const stem = join(snapshot, `.mlxfast-v1-${key}`);
  return { pins: `${stem}.pins`, stamp: `${stem}.verified` };
}

export function recordsIn(snapshot: string): DownloadRecord[] {
  const names = isDirectory(snapshot) ? readdirSync(snapshot) : [];
  return names.flatMap((name) => PINS_FILE.exec(name)?.[1] ?? []).map((key) => recordWithKey(snapshot, key));
}

/** One damaged record must not keep the cache from being listed or cleared. */
export function pinsOf(path: string): PinnedFile[] {
  return unlessDamaged(() => readPins(path)) ?? [];
}

/** Each way to name a file has a record of its own, but a file's whole path finds any that is for it. */
export function recordFor(snapshot: string, file = ""): DownloadRecord {
  const own = recordWithKey(snapshot, sha256(file).slice(0, 12));
  if (file === "" || existsSync(own.pins)) return own;
  return recordsIn(snapshot).find(({ pins }) => pinsOf(pins)[0]?.path === file) ?? own;
}
