// The one way to write a folder. Only what mlxfast wrote, and nobody has changed since, is ever lost.

import {
  chmodSync,
  cpSync,
  existsSync,
  lstatSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  renameSync,
  statSync,
} from "node:fs";
import { dirname, join } from "node:path";
import { refuseArgument } from "./errors.ts";
import {
  asWriteFailure,
  fingerprint,
  isDirectory,
  isPresent,
  isWithin,
  realPath,
  writeNewFile,
} from "./files.ts";
import { hashFileJob } from "./hashes.ts";
import type { Job } from "./job.ts";
import { type FileKind, isOurs } from "./replace-file.ts";
import { scratchFolder } from "./scratch.ts";

/**
 * The hashes of a folder's files as they were written, in the format of `sha256sum`. It has the one name that
 * benchd leaves out of its hash of the weights.
 */
export const FOLDER_RECEIPT = ".benchmark-source.sha256";
export const FOLDER_RECEIPT_KIND: FileKind = {
  name: "a list of hashes",
  ours: /^(# mlxfast \w+\n)?([0-9a-f]{64}( {2}.+)?\n?)+$/,
};

/** Files that may lie in a weights folder, and are no part of the model. */
export const BYSTANDERS: readonly string[] = [".gitkeep", FOLDER_RECEIPT, ".DS_Store"];

export interface FolderPlan {
  readonly output: string;
  /** The command that is writing, for messages. */
  readonly command: string;
  /** How to send the output elsewhere. */
  readonly elsewhere?: string;
  /** The free space needed. */
  readonly bytes: number;
  /** The files that `fill` writes. */
  readonly files: readonly string[];
  /** Writes the content into the empty `directory`. */
  fill(directory: string): Job<void>;
  /** Why the folder must stay even if mlxfast wrote all of it, if it must. */
  objection?(directory: string): Job<string | undefined>;
  /** For a folder with no receipt: the hashes of what an earlier run would have written there, by name. */
  reconstruct?(directory: string): Job<ReadonlyMap<string, string>>;
}

function refuse(output: string, plan: FolderPlan, fault: string): never {
  const { elsewhere = "pass a new or empty folder as --output" } = plan;
  return refuseArgument(`The output ${output} ${fault}. Move that away, or ${elsewhere}.`);
}

/** Builds a folder beside its destination and then renames it into place, so that a failure changes nothing. */
export function* writeFolder(plan: FolderPlan): Job<void> {
  try {
    const output = realPath(plan.output);
    checkPlace(output, plan);
    const earlier =
      readReceipt(output, plan) ??
      (plan.reconstruct ? yield* plan.reconstruct(output) : new Map<string, string>());
    const names = [...earlier.keys(), ...plan.files];
    const state = (): string =>
      presentIn(output, names)
        .map((name) => fingerprint(join(output, name)))
        .join();
    const before = state();
    const doubtful = yield* unaccountedFiles(output, plan, earlier);

    using scratch = scratchFolder(dirname(output), plan.bytes);
    const fresh = join(scratch.path, "new");
    mkdirSync(fresh);
    yield* plan.fill(fresh);
    const written = new Map<string, string>();
    for (const name of plan.files.toSorted()) written.set(name, yield* hashFileJob(join(fresh, name)));
    const lines = [...written].map(([name, hash]) => `${hash}  ${name}\n`);
    writeNewFile(join(fresh, FOLDER_RECEIPT), [Buffer.from(receiptHeading(plan) + lines.join(""))]);

    // Nothing is lost with a file that is about to be written again, byte for byte.
    const [changed] = [...doubtful].find(([name, hash]) => written.get(name) !== hash) ?? [];
    if (changed)
      refuse(
        output,
        plan,
        `holds ${changed}, which is not as \`mlxfast ${plan.command}\` wrote it and will not be replaced`,
      );
    if (state() !== before) refuse(output, plan, "was changed while its replacement was being written");
    swap(fresh, output, join(scratch.path, "old"));
  } catch (error) {
    throw asWriteFailure(plan.output, error);
  }
}

/** What `directory` holds, bystanders aside. Only subfolders on the way to one of `files` are entered. */
export function entriesOf(directory: string, files: readonly string[], folder = ""): string[] {
  return readdirSync(join(directory, folder), { withFileTypes: true })
    .filter((entry) => !BYSTANDERS.includes(entry.name) || entry.isDirectory())
    .flatMap((entry) => {
      const path = folder + entry.name;
      const enter = entry.isDirectory() && files.some((file) => file.startsWith(`${path}/`));
      return enter ? entriesOf(directory, files, `${path}/`) : [path];
    })
    .sort();
}

function presentIn(output: string, files: readonly string[]): string[] {
  return existsSync(output) ? entriesOf(output, files) : [];
}

function receiptHeading({ command }: FolderPlan): string {
  return `# mlxfast ${command}\n`;
}

/** One command's output may be another's input, so each heeds only its own receipts. */
function readReceipt(directory: string, plan: FolderPlan): Map<string, string> | undefined {
  const path = join(directory, FOLDER_RECEIPT);
  const text = isDirectory(directory) && isOurs(path, FOLDER_RECEIPT_KIND) ? readFileSync(path, "utf8") : "";
  if (!text.startsWith(receiptHeading(plan))) return undefined;
  return new Map(text.matchAll(/^(\w{64}) {2}(.+)$/gm).map(([, hash, name]) => [name, hash]));
}

function checkPlace(output: string, plan: FolderPlan): void {
  if (!isPresent(output)) return;
  if (!existsSync(output)) refuse(output, plan, "is a link to a folder that does not exist");
  if (!isDirectory(output)) refuse(output, plan, "is a file");
  if (isWithin(realPath("."), output)) refuse(output, plan, "contains the working directory");
  if (statSync(output).dev !== statSync(dirname(output)).dev) {
    refuse(output, plan, "is a mount point, which cannot be replaced, though a folder inside it can");
  }
}

/** The files that are not as an earlier run left them, with their hashes. Refuses any that will not be written again. */
function* unaccountedFiles(
  output: string,
  plan: FolderPlan,
  earlier: ReadonlyMap<string, string>,
): Job<Map<string, string>> {
  const known = [...earlier.keys(), ...plan.files];
  const present = presentIn(output, known);
  const foreign = present.filter((name) => !known.includes(name) || !lstatSync(join(output, name)).isFile());
  if (foreign.length > 0) {
    const rest = foreign.length > 1 ? ` and ${foreign.length - 1} more` : "";
    const fault = `holds ${foreign[0]}${rest}, which \`mlxfast ${plan.command}\` did not write and will not delete`;
    refuse(output, plan, fault);
  }
  const objection = present.length > 0 && plan.objection && (yield* plan.objection(output));
  if (objection) refuse(output, plan, objection);
  const doubtful = new Map<string, string>();
  for (const name of present) {
    const hash = yield* hashFileJob(join(output, name));
    if (hash !== earlier.get(name)) doubtful.set(name, hash);
  }
  return doubtful;
}

function swap(fresh: string, output: string, aside: string): void {
  const replacing = existsSync(output);
  if (replacing) {
    const keep = join(output, ".gitkeep");
    if (isPresent(keep)) cpSync(keep, join(fresh, ".gitkeep"), { verbatimSymlinks: true });
    chmodSync(fresh, statSync(output).mode);
    renameSync(output, aside);
  }
  try {
    renameSync(fresh, output);
  } catch (error) {
    if (replacing) renameSync(aside, output);
    throw error;
  }
}
