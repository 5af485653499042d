import { statSync } from "node:fs";
import { basename, join } from "node:path";
import { EngineError } from "../../util/errors.ts";
import { InputFile, isDirectory, isPresent, visibleEntries } from "../../util/files.ts";
import { BlockFile } from "./block-file.ts";
import { GGUF_MAGIC, readGgufHeader } from "./header.ts";
import { Q27_MAGIC, readQ27Header } from "./q27.ts";

/** `mtp` is a head that was saved without its model. */
export type FileRole = "model" | "mtp" | "dflash" | "vision";

const BLOCK_FILE = /\.(gguf|q27)$/i;
const CHECKPOINT_FILE = /^model(-\d+-of-\d+)?\.safetensors(\.index\.json)?$/;

/** llama.cpp's mark in the name of a vision tower's file. */
export const VISION_FILE = /mmproj/i;

export function openBlockFile(path: string): BlockFile {
  using stack = new DisposableStack();
  const input = stack.use(new InputFile(path, "bad_checkpoint"));
  const magic = magicOf(input);
  if (magic !== GGUF_MAGIC && magic !== Q27_MAGIC) {
    const fault = input.size === 0 ? "is empty" : "does not start as a GGUF or q27 file does";
    throw new EngineError(
      "bad_checkpoint",
      `${path} ${fault}. Download it again or, for an MLX checkpoint, name the folder that holds its config.json.`,
    );
  }
  const file = new BlockFile(input, magic === GGUF_MAGIC ? readGgufHeader(input) : readQ27Header(input));
  stack.move();
  return file;
}

/** By its name or, since caches name files by their hashes, by its first bytes. */
function isBlockFile(path: string): boolean {
  if (BLOCK_FILE.test(path)) return true;
  if (!isPresent(path) || !statSync(path, { throwIfNoEntry: false })?.isFile()) return false;
  using input = new InputFile(path, "bad_checkpoint");
  return [GGUF_MAGIC, Q27_MAGIC].includes(magicOf(input));
}

export function roleOf({ metadata, tensors }: BlockFile): FileRole {
  const architecture = metadata["general.architecture"];
  if (architecture === "clip") return "vision";
  if (architecture === "dflash") return "dflash";
  const hasHead = tensors.keys().some((name) => name.includes(".nextn."));
  return hasHead && !tensors.has("blk.0.attn_norm.weight") ? "mtp" : "model";
}

/** The GGUF and q27 files in a folder, in order of name. */
export function blockFilesIn(directory: string): string[] {
  return visibleEntries(directory)
    .filter((name) => BLOCK_FILE.test(name))
    .map((name) => join(directory, name));
}

/**
 * `path` if it is a GGUF or q27 file, or else the one such file in that folder that has one of `roles`. A folder
 * of safetensors has none. Files that do not open count only if no other will do, and then say what is wrong.
 */
export function findBlockFile(path: string, roles: readonly FileRole[] = ["model"]): string | undefined {
  if (!isDirectory(path)) return isBlockFile(path) ? path : undefined;
  if (visibleEntries(path).some((name) => CHECKPOINT_FILE.test(name))) return undefined;
  const failures: EngineError[] = [];
  const found = blockFilesIn(path).filter((candidate) => {
    if (VISION_FILE.test(basename(candidate))) return false;
    try {
      using file = openBlockFile(candidate);
      return roles.includes(roleOf(file));
    } catch (error) {
      if (!(error instanceof EngineError)) throw error;
      failures.push(error);
      return false;
    }
  });
  if (found.length > 1) {
    const names = found.map((file) => basename(file)).join(", ");
    throw new EngineError(
      "bad_argument",
      `${path} holds ${found.length} models: ${names}. Name one of the files.`,
    );
  }
  if (found.length === 0 && failures.length > 0) throw failures[0];
  return found[0];
}

function magicOf(input: InputFile): string {
  return input.read(0, Math.min(input.size, GGUF_MAGIC.length)).toString("latin1");
}
