// Reading prompts, and writing goldens that the judge is sure to accept.

import { z } from "zod";
import { type Golden, type GoldenRules, type Pin, readGolden } from "../bench/golden.ts";
import { sha256 } from "../bench/hashes.ts";
import { InputFile } from "../checkpoint/files.ts";
import { checkJson, sortedJson } from "../checkpoint/json-file.ts";
import { EngineError } from "../errors.ts";
import { replaceFile } from "./replace-file.ts";

export function readText(path: string): string {
  using file = new InputFile(path, "bad_argument");
  return decodeText(file.read(0, file.size), path);
}

/** UTF-8, or UTF-16 with its mark. `source` names the bytes in an error. */
export function decodeText(bytes: Buffer, source: string): string {
  const marks = { fffe: "utf-16le", feff: "utf-16be" } as const;
  const encoding = marks[bytes.toString("hex", 0, 2) as keyof typeof marks] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch (cause) {
    throw new EngineError("bad_argument", `${source} is neither UTF-8 nor UTF-16 text. Save it as UTF-8.`, {
      cause,
    });
  }
}

/** A JSON array, or ids separated by commas or spaces. `source` names them in an error. */
export function parseTokenIds(text: string, source: string, vocab: number): number[] {
  const words = text
    .trim()
    .replace(/^\[(.*)\]$/s, "$1")
    .split(/[\s,]+/)
    .filter(Boolean);
  const range = `a token is a whole number from 0 to ${vocab - 1}`;
  const ids = words.map((word) => (/^\d+$/.test(word) ? Number(word) : word));
  return checkJson(ids, source, z.array(z.int(range).lt(vocab, range)), "bad_argument");
}

/** `path` changes only if the new content reads back as a golden. Returns the file's pin. */
export function writeGolden(path: string, golden: Golden, rules: GoldenRules): Pin {
  const text = sortedJson(golden);
  replaceFile(path, text, { check: (scratch) => readGolden(scratch, rules) });
  return { sha256: sha256(text), bytes: Buffer.byteLength(text) };
}
