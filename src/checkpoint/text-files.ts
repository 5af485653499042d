import { existsSync, readFileSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { z } from "zod";
import { EngineError } from "../errors.ts";
import { findBlockFile, openBlockFile } from "./gguf/open.ts";
import { templateOf, tokenizerOf } from "./gguf/tokenizer.ts";
import { readJsonFile } from "./json-file.ts";

export const TOKENIZER_FILE = "tokenizer.json";
export const TOKENIZER_CONFIG_FILE = "tokenizer_config.json";
export const TEMPLATE_FILE = "chat_template.jinja";

const Definition = z.looseObject({ model: z.looseObject({}), added_tokens: z.array(z.unknown()) });

export interface TokenizerFiles {
  /** Where they came from, for messages. */
  readonly path: string;
  /** What tokenizer.json holds. */
  readonly definition: z.infer<typeof Definition>;
  /** What tokenizer_config.json holds. */
  readonly config: Record<string, unknown>;
}

/** `model` is whatever `openPack` takes. */
export function readTokenizerFiles(model: string): TokenizerFiles {
  const single = findBlockFile(resolve(model));
  if (single !== undefined) {
    using file = openBlockFile(single);
    return tokenizerOf(file);
  }
  const [path, configPath] = [TOKENIZER_FILE, TOKENIZER_CONFIG_FILE].map((name) => join(model, name));
  const definition = readJsonFile(path, Definition, "bad_checkpoint");
  const config = existsSync(configPath) ? readJsonFile(configPath, z.looseObject({}), "bad_checkpoint") : {};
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
  return (file && templateOf(file)) ?? (existsSync(path) ? readFileSync(path, "utf8") : undefined);
}
