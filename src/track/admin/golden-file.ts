// Reading token ids, and writing goldens that the judge is sure to accept.

import { z } from "zod";
import type { Pin } from "../../hub/pins.ts";
import { refuseArgument } from "../../util/errors.ts";
import { isSameFile } from "../../util/files.ts";
import { sha256 } from "../../util/hashes.ts";
import { checkJson, sortedJson } from "../../util/json-file.ts";
import { checkReplaceable, type FileKind, replaceFile } from "../../util/replace-file.ts";
import { type Golden, type GoldenRules, readGolden } from "../golden.ts";

export const GOLDEN_FILE: FileKind = { name: "a golden", elsewhere: "pass another --output", receipt: true };

/** A JSON array, or ids separated by commas, semicolons or spaces. `source` names them in an error. */
export function parseTokenIds(text: string, source: string, vocab: number): number[] {
  const list = text
    .trim()
    .replace(/^\[(.*)\]$/s, "$1")
    .trim()
    .replace(/\s+/g, " ")
    .replace(/ ?[,;]$/, "");
  // A gap between two commas stays, and is refused: to skip it would shift every later token.
  const words = list === "" ? [] : list.split(/ ?[,;] ?| /);
  const range = `a token is a whole number from 0 to ${vocab - 1}`;
  const ids = words.map((word) => (/^\d+$/.test(word) ? Number(word) : word));
  return checkJson(ids, source, z.array(z.int(range).lt(vocab, range)), "bad_argument");
}

/** The refusals that need not wait for a recording. A golden with no receipt may yet prove equal to the new one. */
export function checkGoldenPlace(path: string, inputs: readonly (string | undefined)[]): void {
  if (inputs.some((input) => input !== undefined && isSameFile(input, path))) {
    refuseArgument(`${path} is also the prompt's file, so it will not be replaced. Pass another --output.`);
  }
  checkReplaceable(path, { ...GOLDEN_FILE, ours: /"model_provenance"/ });
}

/** `path` changes only if the new content reads back as a golden. Returns the file's pin. */
export function writeGolden(path: string, golden: Golden, rules: GoldenRules, kind = GOLDEN_FILE): Pin {
  const text = sortedJson(golden);
  replaceFile(path, text, kind, { check: (scratch) => readGolden(scratch, rules) });
  return { sha256: sha256(text), bytes: Buffer.byteLength(text) };
}
