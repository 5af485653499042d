// Where `mlxfast tune` keeps its choice: one small file for each kind of GPU.

import { existsSync, readFileSync, statSync } from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { z } from "zod";
import { environment } from "../../util/environment.ts";
import { EngineError, messageOf } from "../../util/errors.ts";
import { systemCode } from "../../util/files.ts";
import { isJsonOf, quote, readJsonFile, sortedJson } from "../../util/json-file.ts";
import { checkReplaceable, type FileKind, removeFile, replaceFile } from "../../util/replace-file.ts";
import { type Choice, FAMILIES, type Family, variantsOf } from "./variants.ts";

const FORMAT = "mlxfast-metal-tuning";
export const TUNING_VERSION = 1;
const MAX_BYTES = 65536;

/** What was timed. */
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
  choice: z.record(z.string(), z.unknown()),
});
type Contents = z.infer<typeof Contents>;

const TUNING_FILE: FileKind = {
  name: "a tuning",
  elsewhere: "set BENCH_WORKER_TUNING_DIR to another folder",
  ours: (content) => isJsonOf(Header, content),
  receipt: true,
};

export interface Tuning {
  /** The entries that this GPU offers. They have yet to pass their checks. */
  readonly choice: Partial<Choice>;
  /** What was not taken as it stands, and why. */
  readonly notes: readonly [what: string, reason: string][];
}

export const NO_TUNING: Tuning = { choice: {}, notes: [] };

export function tuningPath({ name }: Pick<Tuned, "name">): string {
  // Not XDG_CACHE_HOME, which a judge does not pass to its worker.
  const folder = environment.BENCH_WORKER_TUNING_DIR || join(homedir(), ".cache/mlxfast/tuning");
  const file = `${name.toLowerCase().replace(/[^a-z0-9]+/g, "-")}.json`;
  return join(folder, file);
}

function parse(path: string, device: Tuned): Contents | string {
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
  if (header.version > TUNING_VERSION) return `has version ${header.version}, from a newer mlxfast`;
  const contents = Contents.safeParse(header).data;
  if (!contents) return "is damaged";
  if (contents.name !== device.name) return `is for another GPU, ${quote(contents.name)}`;
  return contents;
}

export function entryNote(family: string, fault: string): Tuning["notes"][number] {
  return [`the stored tuning's ${quote(family)}`, `It ${fault}. Run \`mlxfast tune\` again.`];
}

/** Another system or other kernels make a choice slower at worst, so they only earn a note. */
function usable(path: string, stored: Contents, device: Tuned, tensorOps: boolean): Tuning {
  const choice: Partial<Record<Family, string>> = {};
  const notes: Tuning["notes"][number][] = [];
  const changes = [
    ...(stored.sourceHash === device.sourceHash ? [] : ["with other kernels"]),
    ...(stored.system === device.system ? [] : [`on another system, ${quote(stored.system)}`]),
  ];
  if (changes.length > 0) {
    const advice = "It still applies, but `mlxfast tune` may now choose better.";
    notes.push(["the stored tuning's age", `${path} was timed ${changes.join(" and ")}. ${advice}`]);
  }
  for (const family of FAMILIES) {
    const given = stored.choice[family];
    const variant = variantsOf(family, tensorOps).find((name) => name === given);
    if (variant) choice[family] = variant;
    // Other kernels may not have had this kind of work, and the note on age has said so.
    else if (given !== undefined || stored.sourceHash === device.sourceHash)
      notes.push(entryNote(family, `is ${quote(given)}, and this GPU offers no such variant`));
  }
  const strays = Object.keys(stored.choice).filter((key) => !FAMILIES.includes(key as Family));
  for (const key of strays) notes.push(entryNote(key, "is no kind of work that this mlxfast tunes"));
  return { choice, notes };
}

/** Never writes, and never throws: a sandbox may hide any path. */
export function readTuning(device: Tuned, tensorOps: boolean): Tuning {
  let path = "The file";
  let found: Contents | string;
  try {
    path = tuningPath(device);
    const status = statSync(path);
    if (status.isFile() && status.size === 0) return NO_TUNING;
    found = status.isFile() && status.size <= MAX_BYTES ? parse(path, device) : "is not a tuning file";
  } catch (error) {
    if (systemCode(error) === "ENOENT") return NO_TUNING;
    found = `cannot be read (${systemCode(error) ?? messageOf(error)})`;
  }
  if (typeof found !== "string") return usable(path, found, device, tensorOps);
  const remedy = "Remove it, and run `mlxfast tune` again.";
  return { choice: {}, notes: [["the stored tuning", `${path} ${found}. ${remedy}`]] };
}

/** The user never names this path, so a failure says how to move it. */
function changing<T>(change: () => T): T {
  try {
    return change();
  } catch (cause) {
    if (!(cause instanceof EngineError && cause.code === "io_failure")) throw cause;
    throw new EngineError("io_failure", `${cause.message} Set BENCH_WORKER_TUNING_DIR to it.`, { cause });
  }
}

/** Refuses a place where a new choice could not be stored. Returns the paths of the file and of its forerunner. */
export function checkTuningPlace(device: Pick<Tuned, "name">): [path: string, previous: string] {
  const path = tuningPath(device);
  const previous = `${path}.previous`;
  for (const file of existsSync(path) ? [path, previous] : [path])
    changing(() => checkReplaceable(file, TUNING_FILE));
  return [path, previous];
}

/** Any earlier file is kept as `previous`. */
export function writeTuning(
  { name, system, sourceHash }: Tuned,
  choice: Choice,
): { path: string; previous?: string } {
  const [path, previous] = checkTuningPlace({ name });
  const earlier = existsSync(path);
  const text = sortedJson({ format: FORMAT, version: TUNING_VERSION, name, system, sourceHash, choice });
  changing(() => {
    if (earlier) replaceFile(previous, readFileSync(path), TUNING_FILE);
    replaceFile(path, text, TUNING_FILE);
  });
  return { path, previous: earlier ? previous : undefined };
}

/** Whether there was a file to remove. */
export function removeTuning(device: Tuned): boolean {
  const path = tuningPath(device);
  checkReplaceable(path, TUNING_FILE);
  return removeFile(path, TUNING_FILE);
}
