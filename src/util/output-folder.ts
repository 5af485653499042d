import {
  copyFileSync,
  existsSync,
  mkdirSync,
  mkdtempSync,
  readdirSync,
  realpathSync,
  renameSync,
  rmSync,
  statfsSync,
  statSync,
} from "node:fs";
import { basename, dirname, join, resolve, sep } from "node:path";
import { EngineError, messageOf } from "./errors.ts";
import { formatBytes, isDirectory, systemCode } from "./files.ts";
import type { Job } from "./job.ts";

/** Files that other tools leave in a weights folder. They are no part of the model. */
export const BYSTANDERS: readonly string[] = [".gitkeep", ".benchmark-source.sha256", ".DS_Store"];

export interface FolderPlan {
  readonly output: string;
  /** The command that is writing, for messages. */
  readonly command: string;
  /** The free space needed. */
  readonly bytes: number;
  /** The files that an earlier run of the command left in or below `directory`. Only these may be lost. */
  earlierFiles(directory: string): readonly string[];
  /** Writes the content into the empty `directory`. */
  fill(directory: string): Job<void>;
}

/** Builds a folder beside its destination and then renames it into place, so that a failure changes nothing. */
export function* writeFolder(plan: FolderPlan): Job<void> {
  try {
    const output = realPath(plan.output);
    checkReplaceable(output, plan);
    using scratch = scratchFolder(dirname(output), plan.bytes);
    const fresh = join(scratch.path, "new");
    mkdirSync(fresh);
    yield* plan.fill(fresh);
    checkReplaceable(output, plan);
    swap(fresh, output, join(scratch.path, "old"));
  } catch (error) {
    throw asWriteFailure(plan.output, error);
  }
}

/** Gives a failed system call a remedy, and leaves any other error as it is. */
export function asWriteFailure(path: string, cause: unknown): unknown {
  if (systemCode(cause) === undefined) return cause;
  const message = `Cannot write ${path}: ${messageOf(cause)}. Choose a place that is writable and has room.`;
  return new EngineError("io_failure", message, { cause });
}

export interface ScratchFolder extends Disposable {
  readonly path: string;
}

/** A hidden folder in `parent` with room for `bytes`, removed on disposal. */
export function scratchFolder(parent: string, bytes: number): ScratchFolder {
  mkdirSync(parent, { recursive: true });
  removeAbandonedScratch(parent);
  const { bavail, bsize } = statfsSync(parent);
  if (bavail * bsize < bytes) {
    throw new EngineError(
      "io_failure",
      `${parent} has ${formatBytes(bavail * bsize)} free, but ${formatBytes(bytes)} are needed. ` +
        "Free some space or choose another disk.",
    );
  }
  const path = mkdtempSync(join(parent, `.mlxfast-partial-${process.pid}-`));
  return { path, [Symbol.dispose]: () => rmSync(path, { recursive: true, force: true }) };
}

/** The absolute path with links resolved, as far as it exists. */
export function realPath(path: string): string {
  const absolute = resolve(path);
  return existsSync(absolute)
    ? realpathSync(absolute)
    : join(realPath(dirname(absolute)), basename(absolute));
}

/** Whether the real path `inner` is `outer` or lies below it. */
export function isWithin(inner: string, outer: string): boolean {
  return (inner + sep).startsWith(outer.endsWith(sep) ? outer : outer + sep);
}

/** What `directory` holds, bystanders aside. Only subfolders on the way to one of `files` are entered. */
export function entriesOf(directory: string, files: readonly string[], folder = ""): string[] {
  return readdirSync(join(directory, folder), { withFileTypes: true })
    .filter(({ name }) => !BYSTANDERS.includes(name))
    .flatMap((entry) => {
      const path = folder + entry.name;
      const enter = entry.isDirectory() && files.some((file) => file.startsWith(`${path}/`));
      return enter ? entriesOf(directory, files, `${path}/`) : [path];
    })
    .sort();
}

function checkReplaceable(output: string, plan: FolderPlan): void {
  if (!existsSync(output)) return;
  const refuse = (fault: string): EngineError =>
    new EngineError("bad_argument", `The output ${output} ${fault}. Pass a new or empty folder as --output.`);
  if (!isDirectory(output)) throw refuse("is a file");
  if (isWithin(realPath("."), output)) throw refuse("contains the working directory");
  if (statSync(output).dev !== statSync(dirname(output)).dev) {
    throw refuse("is a mount point, which cannot be replaced, though a folder inside it can");
  }
  const expendable = plan.earlierFiles(output);
  const foreign = entriesOf(output, expendable).filter((name) => !expendable.includes(name));
  if (foreign.length > 0) {
    const rest = foreign.length > 1 ? ` and ${foreign.length - 1} more` : "";
    throw refuse(
      `holds ${foreign[0]}${rest}, which \`mlxfast ${plan.command}\` did not write and will not delete`,
    );
  }
}

function swap(fresh: string, output: string, aside: string): void {
  const replacing = existsSync(output);
  if (existsSync(join(output, ".gitkeep"))) copyFileSync(join(output, ".gitkeep"), join(fresh, ".gitkeep"));
  if (replacing) renameSync(output, aside);
  try {
    renameSync(fresh, output);
  } catch (error) {
    if (replacing) renameSync(aside, output);
    throw error;
  }
}

/** A process that was killed outright leaves gigabytes behind, out of sight. */
function removeAbandonedScratch(parent: string): void {
  for (const name of readdirSync(parent)) {
    const owner = /^\.mlxfast-partial-(\d+)-\w{6}$/.exec(name)?.[1];
    if (owner === undefined || isRunning(Number(owner))) continue;
    const path = join(parent, name);
    if (statSync(path, { throwIfNoEntry: false })?.uid === process.getuid?.()) {
      rmSync(path, { recursive: true, force: true });
    }
  }
}

function isRunning(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return systemCode(error) !== "ESRCH";
  }
}
