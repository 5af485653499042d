// Where `mlxfast tune` keeps its choice: one small file for each kind of GPU.

import { mkdirSync, renameSync, rmSync, statSync, writeFileSync } from "node:fs";
import { homedir } from "node:os";
import { dirname, join } from "node:path";
import { z } from "zod";
import { systemCode } from "../../checkpoint/files.ts";
import { quote, readJsonFile, sortedJson } from "../../checkpoint/json-file.ts";
import { EngineError, messageOf } from "../../errors.ts";
import { type Choice, FAMILIES, variantsOf } from "./variants.ts";

const FORMAT = "mlxfast-metal-tuning";
const VERSION = 1;
const MAX_BYTES = 65536;

/** What was timed. A tuning holds only while all three stay the same. */
export interface Tuned {
  readonly name: string;
  readonly system: string;
  readonly sourceHash: string;
}

const Header = z.looseObject({ format: z.literal(FORMAT), version: z.int().positive() });
const Contents = z.object({
  name: z.string(),
  system: z.string(),
  sourceHash: z.string(),
  choice: z.record(z.string(), z.string()),
});

export function tuningPath({ name }: Pick<Tuned, "name">): string {
  // Not XDG_CACHE_HOME, which a judge does not pass to its worker.
  const folder = process.env.BENCH_WORKER_TUNING_DIR || join(homedir(), ".cache/mlxfast/tuning");
  const file = `${name.toLowerCase().replace(/[^a-z0-9]+/g, "-")}.json`;
  return join(folder, file);
}

function parse(path: string, device: Tuned, tensorOps: boolean): Choice | string {
  let json: unknown;
  try {
    json = readJsonFile(path, z.unknown(), "bad_argument");
  } catch (error) {
    const { cause } = error as Error;
    if (systemCode(cause)) throw cause;
    return "is damaged";
  }
  const header = Header.safeParse(json).data;
  if (!header) return "is not a tuning file";
  if (header.version > VERSION) return `has version ${header.version}, from a newer mlxfast`;
  const contents = Contents.safeParse(header).data;
  if (!contents) return "is damaged";
  if (contents.name !== device.name) return `is for another GPU, ${quote(contents.name)}`;
  if (contents.system !== device.system) return `was timed on another system, ${quote(contents.system)}`;
  if (contents.sourceHash !== device.sourceHash) return "was timed with other kernels";
  const unknown = FAMILIES.find((family) => !variantsOf(family, tensorOps).includes(contents.choice[family]));
  if (unknown)
    return `has no variant that this GPU offers for ${unknown} (${quote(contents.choice[unknown])})`;
  return contents.choice as Choice;
}

/** Neither a choice nor a problem if there is no file. Never throws: a sandbox may hide any path. */
export function readTuning(device: Tuned, tensorOps: boolean): { choice?: Choice; problem?: string } {
  let path = "The file";
  let found: Choice | string;
  try {
    path = tuningPath(device);
    const status = statSync(path);
    found =
      status.isFile() && status.size <= MAX_BYTES ? parse(path, device, tensorOps) : "is not a tuning file";
  } catch (error) {
    if (systemCode(error) === "ENOENT") return {};
    found = `cannot be read (${systemCode(error) ?? messageOf(error)})`;
  }
  if (typeof found !== "string") return { choice: found };
  return { problem: `${path} ${found}. Run \`mlxfast tune\` again, or \`mlxfast tune --reset\`.` };
}

function changing<T>(path: string, change: () => T): T {
  try {
    return change();
  } catch (cause) {
    const remedy = "Set BENCH_WORKER_TUNING_DIR to a folder that you can write.";
    throw new EngineError("io_failure", `Cannot change ${path}: ${messageOf(cause)}. ${remedy}`, { cause });
  }
}

/** Replaces the file in one step, so that no reader sees a part of it. Returns its path. */
export function writeTuning({ name, system, sourceHash }: Tuned, choice: Choice): string {
  const path = tuningPath({ name });
  const partial = `${path}.${process.pid}.partial`;
  const text = sortedJson({ format: FORMAT, version: VERSION, name, system, sourceHash, choice });
  changing(path, () => {
    mkdirSync(dirname(path), { recursive: true });
    try {
      writeFileSync(partial, text, { flush: true });
      renameSync(partial, path);
    } finally {
      rmSync(partial, { force: true });
    }
  });
  return path;
}

/** Whether there was a file to remove. */
export function removeTuning(device: Tuned): boolean {
  const path = tuningPath(device);
  return changing(path, () => {
    const present = statSync(path, { throwIfNoEntry: false }) !== undefined;
    rmSync(path, { force: true });
    return present;
  });
}
