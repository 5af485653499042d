// The one way to write and remove single files. Only what mlxfast wrote, and nobody has changed since, is ever lost.

import {
  chmodSync,
  existsSync,
  lstatSync,
  readFileSync,
  renameSync,
  rmSync,
  statSync,
  symlinkSync,
  truncateSync,
} from "node:fs";
import { basename, dirname, join } from "node:path";
import { refuseArgument } from "./errors.ts";
import { isPresent, realPath, writeNewFile, writing } from "./files.ts";
import { sha256 } from "./hashes.ts";
import { scratchFolder } from "./scratch.ts";

/** Nothing that is written here is larger, so a larger file need not be read. */
const MAX_BYTES = 256e6;
const PERMISSIONS = 0o777;

/** How to tell a file that mlxfast wrote from anyone else's. An empty file counts as ours. */
export interface FileKind {
  /** For messages: "a score". */
  readonly name: string;
  /** How to send the output elsewhere: "pass another --output". */
  readonly elsewhere?: string;
  /** Recognises the content. A receipt, where there is one, overrules it. */
  readonly ours?: RegExp | ((content: Buffer) => boolean);
  /** Keeps the file's hash in a hidden file beside it, for content that cannot show whether it was edited. */
  readonly receipt?: boolean;
}

export interface ReplaceOptions {
  /** By default an earlier file's mode is kept. */
  readonly mode?: number;
  /** Sees the complete file before it takes its place, and may throw. */
  check?(scratch: string): void;
}

/** One line of `sha256sum`. */
export const CHECKSUM_FILE: FileKind = { name: "a checksum", ours: /^[0-9a-f]{64}( {2}.+)?\n?$/ };
const RECEIPT: FileKind = { name: "a receipt", ours: /^mlxfast 1( [0-9a-f]{64})+\n$/ };

function receiptOf(file: string): string {
  return join(dirname(file), `.${basename(file)}.mlxfast`);
}

/** Vouches for `contents` at `path`. By default for what is there, which another program has just written for us. */
export function writeReceipt(path: string, contents: readonly Uint8Array[] = [readFileSync(path)]): void {
  replaceFile(receiptOf(realPath(path)), `mlxfast 1 ${contents.map(sha256).join(" ")}\n`, RECEIPT);
}

export function isOurs(path: string, { ours, receipt }: FileKind): boolean {
  const status = statSync(path, { throwIfNoEntry: false });
  if (!status?.isFile() || status.size > MAX_BYTES) return false;
  if (status.size === 0) return true;
  const [content, record] = [readFileSync(path), receiptOf(realPath(path))];
  if (receipt && isOurs(record, RECEIPT)) return readFileSync(record, "utf8").includes(sha256(content));
  return ours instanceof RegExp ? ours.test(content.toString()) : ours?.(content) === true;
}

/** Refuses unless `path` is free or ours. Call it before long work too, so that a refusal wastes none. */
export function checkReplaceable(path: string, kind: FileKind): void {
  const refuse = (fault: string): never =>
    refuseArgument(`${path} ${fault}. Move it away${kind.elsewhere ? `, or ${kind.elsewhere}` : ""}.`);
  writing(path, () => {
    if (kind.receipt) checkReplaceable(receiptOf(realPath(path)), RECEIPT);
    if (!isPresent(path) || isOurs(path, kind)) return;
    if (!existsSync(path)) refuse("is a link to a file that does not exist");
    if (!statSync(path).isFile()) refuse("is not a regular file");
    refuse(`is not ${kind.name} that mlxfast wrote, or has been changed since, so it will not be replaced`);
  });
}

/** Readers see the old content or the new, never a part. A link is followed, and stays a link. */
export function replaceFile(
  path: string,
  content: Uint8Array | string,
  kind: FileKind,
  { mode, check }: ReplaceOptions = {},
): void {
  writing(path, () => {
    const [file, bytes] = [realPath(path), Buffer.from(content)];
    const before = statSync(file, { throwIfNoEntry: false });
    const same = before?.isFile() && before.size === bytes.length && readFileSync(file).equals(bytes);
    if (!same) checkReplaceable(path, kind);
    replaceWith(file, (scratch) => {
      writeNewFile(scratch, [bytes]);
      check?.(scratch);
      const permissions = mode ?? before?.mode;
      if (permissions !== undefined) chmodSync(scratch, permissions & PERMISSIONS);
      // Equal bytes do not make another's file ours.
      if (!kind.receipt || (same && !isOurs(file, kind))) return;
      // The receipt goes first and names both contents, so that a kill between the two steps disowns neither.
      writeReceipt(file, [bytes, ...(before ? [readFileSync(file)] : [])]);
    });
    if (kind.receipt && before && isOurs(file, kind)) writeReceipt(file, [bytes]);
  });
}

/** Removes the file if it is ours, and leaves anything else. A link stays, and its file is emptied. Returns whether it did. */
export function removeFile(path: string, kind: FileKind): boolean {
  return writing(path, () => {
    if (!isOurs(path, kind)) return false;
    if (kind.receipt) removeFile(receiptOf(realPath(path)), RECEIPT);
    if (lstatSync(path).isSymbolicLink()) truncateSync(path);
    else rmSync(path, { force: true });
    return true;
  });
}

/** Has `make` create a file out of sight, and renames it to `path`. The caller has checked what is there. */
export function replaceWith(path: string, make: (scratch: string) => void): void {
  writing(path, () => {
    using scratch = scratchFolder(dirname(path));
    const fresh = join(scratch.path, "new");
    make(fresh);
    renameSync(fresh, path);
  });
}

export function replaceLink(path: string, target: string): void {
  replaceWith(path, (scratch) => symlinkSync(target, scratch));
}
