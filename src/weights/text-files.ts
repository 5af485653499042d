import { existsSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { z } from "zod";
import { EngineError } from "../util/errors.ts";
import { readJsonFile, readModelJson } from "../util/json-file.ts";
import { readText, withLineFeeds } from "../util/plain-text.ts";
import { findBlockFile, openBlockFile } from "./gguf/open.ts";
import { templateOf, tokenizerOf } from "./gguf/tokenizer.ts";

export const TOKENIZER_FILE = "tokenizer.json";
export const TOKENIZER_CONFIG_FILE = "tokenizer_config.json";
export const TEMPLATE_FILE = "chat_template.jinja";

/** A loop is several times as fast as zod over a quarter of a million tokens. */
function isVocabulary(value: unknown): boolean {
  if (typeof value !== "object" || value === null) return false;
  return Object.values(value).every((id) => Number.isInteger(id) && id >= 0 && id < 2 ** 31);
}

const Definition = z.looseObject({
  model: z.looseObject({
    vocab: z.custom<Record<string, number>>(isVocabulary, "expected tokens and their ids"),
  }),
  added_tokens: z.array(z.looseObject({ id: z.int32().nonnegative(), content: z.string().min(1) })),
});

export interface TokenizerFiles {
  /** Where they came from, for messages. */
  readonly path: string;
  /** What tokenizer.json holds. */
  readonly definition: z.infer<typeof Definition>;
  /** What tokenizer_config.json holds. */
  readonly config: Record<string, unknown>;
}

/** `model` is whatever `openCheckpoint` takes. */
export function readTokenizerFiles(model: string): TokenizerFiles {
  const single = findBlockFile(resolve(model));
  if (single !== undefined) {
    using file = openBlockFile(single);
    return tokenizerOf(file);
  }
  const [path, configPath] = [TOKENIZER_FILE, TOKENIZER_CONFIG_FILE].map((name) => join(model, name));
  const definition = readJsonFile(path, Definition, "bad_checkpoint");
  const config = existsSync(configPath) ? readModelJson(configPath) : {};
  return { path, definition, config };
}

/** The Jinja source. */
export function readChatTemplate(model: string): string {
  const template = findChatTemplate(model);
  if (template !== undefined) return template;
  const file = findBlockFile(resolve(model));
  throw new EngineError(
    "bad_checkpoint",
    file === undefined
      ? `There is no ${join(model, TEMPLATE_FILE)}. Fetch the model again.`
      : `${file} holds no chat template. Put the MLX pack's ${TEMPLATE_FILE} beside it.`,
  );
}

/** A GGUF's own template comes before a file beside it. */
export function findChatTemplate(model: string): string | undefined {
  const single = findBlockFile(resolve(model));
  using file = single === undefined ? undefined : openBlockFile(single);
  const path = join(file ? dirname(file.path) : model, TEMPLATE_FILE);
  const source =
    (file && templateOf(file)) ?? (existsSync(path) ? readText(path, "bad_checkpoint") : undefined);
  // Python's Jinja takes every kind of line end as a line feed.
  return source && withLineFeeds(source);
}
