import { chmodSync, mkdirSync, renameSync, rmSync, statSync, symlinkSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { EngineError } from "./errors.ts";
import { writeChunks } from "./files.ts";
import { asWriteFailure } from "./output-folder.ts";

/** Has `make` create a file beside `path`, and renames it over `path`. If `make` throws, nothing changes. */
export function replaceWith(path: string, make: (scratch: string) => void): void {
  const scratch = join(dirname(path), `.${basename(path)}.${process.pid}.partial`);
  try {
    mkdirSync(dirname(path), { recursive: true });
    try {
      make(scratch);
      renameSync(scratch, path);
    } finally {
      rmSync(scratch, { force: true });
    }
  } catch (error) {
    throw asWriteFailure(path, error);
  }
}

export interface ReplaceOptions {
  readonly mode?: number;
  /** Sees the complete file before it takes its place, and may throw. */
  check?(scratch: string): void;
}

export function replaceFile(path: string, content: Uint8Array | string, options: ReplaceOptions = {}): void {
  if (statSync(path, { throwIfNoEntry: false })?.isFile() === false) {
    throw new EngineError("bad_argument", `${path} is not a regular file. Name a file to write.`);
  }
  replaceWith(path, (scratch) => {
    for (const _ of writeChunks(scratch, [Buffer.from(content)]));
    if (options.mode !== undefined) chmodSync(scratch, options.mode);
    options.check?.(scratch);
  });
}

export function replaceLink(path: string, target: string): void {
  replaceWith(path, (scratch) => symlinkSync(target, scratch));
}
