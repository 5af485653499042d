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
  writeChunks,
  writeNewFile,
} from "./files.ts";
import { hashFileJob, hashJob } from "./hashes.ts";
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
  ours: /^(# mlxfast [\w-]+\n)?([0-9a-f]{64}( {2}.+)?\n?)+$/,
};

/** Files that may lie in a weights folder, and are no part of the model. */
export const BYSTANDERS: readonly string[] = [".gitkeep", FOLDER_RECEIPT, ".DS_Store"];

export interface FolderFile {
  /** Relative to the folder. */
  readonly name: string;
  readonly bytes: number;
  /** May be called twice. Each chunk is used before the next is asked for. */
  chunks(): Iterable<Uint8Array>;
}

export interface FolderPlan {
  readonly output: string;
  /** The command that is writing, for the receipt and for messages. */
  readonly command: string;
  /** How to send the output elsewhere. */
  readonly elsewhere?: string;
  readonly files: readonly FolderFile[];
  /** Runs once all is written and before anything is replaced, and may throw. */
  confirm?(): void;
  /** Why the folder must stay even if mlxfast wrote all of it, if it must. */
  objection?(directory: string): Job<string | undefined>;
  /** For a folder with no receipt: the files that an earlier run may have written there. */
  forerunners?(directory: string): readonly FolderFile[];
}

export function textFile(name: string, text: string): FolderFile {
  const content = Buffer.from(text);
  return { name, bytes: content.length, chunks: () => [content] };
}

function refuse(output: string, plan: FolderPlan, fault: string): never {
  const { elsewhere = "pass a new or empty folder as --output" } = plan;
  return refuseArgument(`The output ${output} ${fault}. Move that away, or ${elsewhere}.`);
}

/** Builds a folder beside its destination and then renames it into place, so that a failure changes nothing. */
export function* writeFolder(plan: FolderPlan): Job<void> {
  try {
    const output = realPath(plan.output);
    const isUnchanged = yield* checkFolder(plan);
    const total = plan.files.reduce((sum, { bytes }) => sum + bytes, 0);
    using scratch = scratchFolder(dirname(output), total);
    const fresh = join(scratch.path, "new");
    let [done, receipt] = [0, receiptHeading(plan)];
    for (const { name, chunks } of plan.files) {
      const hasher = new Bun.CryptoHasher("sha256");
      mkdirSync(dirname(join(fresh, name)), { recursive: true });
      for (const chunk of writeChunks(join(fresh, name), chunks())) {
        hasher.update(chunk);
        done += chunk.length;
        yield { done, total };
      }
      receipt += `${hasher.digest("hex")}  ${name}\n`;
    }
    writeNewFile(join(fresh, FOLDER_RECEIPT), [Buffer.from(receipt)]);
    plan.confirm?.();
    if (!isUnchanged()) refuse(output, plan, "was changed while its replacement was being written");
    swap(fresh, output, join(scratch.path, "old"));
  } catch (error) {
    throw asWriteFailure(plan.output, error);
  }
}

/**
 * Refuses unless each file in the output is as an earlier run left it, or equals the one that is to replace it.
 * Changes nothing. The result tells whether the output is still as it was checked.
 */
export function* checkFolder(plan: FolderPlan): Job<() => boolean> {
  const output = realPath(plan.output);
  checkPlace(output, plan);
  const receipt = readReceipt(output, plan);
  const candidates = [...plan.files, ...(receipt ? [] : (plan.forerunners?.(output) ?? []))];
  const known = [...(receipt?.keys() ?? []), ...candidates.map(({ name }) => name)];
  const present = presentIn(output, known);
  const state = (): string =>
    presentIn(output, known)
      .map((name) => fingerprint(join(output, name)))
      .join();
  const before = state();

  const foreign = present.filter((name) => !known.includes(name) || !lstatSync(join(output, name)).isFile());
  if (foreign.length > 0) {
    const rest = foreign.length > 1 ? ` and ${foreign.length - 1} more` : "";
    refuse(
      output,
      plan,
      `holds ${foreign[0]}${rest}, which \`mlxfast ${plan.command}\` did not write and will not delete`,
    );
  }
  const objection = present.length > 0 && plan.objection && (yield* plan.objection(output));
  if (objection) refuse(output, plan, objection);
  for (const name of present) {
    const namesakes = candidates.filter((file) => file.name === name);
    if (yield* isAccountedFor(join(output, name), receipt?.get(name), namesakes)) continue;
    refuse(
      output,
      plan,
      `holds ${name}, which is not as \`mlxfast ${plan.command}\` wrote it and will not be replaced`,
    );
  }
  return () => state() === before;
}

function* isAccountedFor(
  path: string,
  recorded: string | undefined,
  candidates: readonly FolderFile[],
): Job<boolean> {
  const hash = yield* hashFileJob(path);
  if (hash === recorded) return true;
  for (const { bytes, chunks } of candidates) {
    if (bytes === statSync(path).size && hash === (yield* hashJob(chunks(), bytes))) return true;
  }
  return false;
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
