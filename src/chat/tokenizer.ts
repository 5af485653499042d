import { existsSync } from "node:fs";
import { join } from "node:path";
import { Tokenizer as Pipeline } from "@huggingface/tokenizers";
import { z } from "zod";
import { readJsonFile } from "../checkpoint/json-file.ts";
import { EngineError, messageOf } from "../errors.ts";

const Definition = z.looseObject({ model: z.looseObject({}), added_tokens: z.array(z.unknown()) });

export interface Tokenizer {
  /** Adds no token of its own. A special token written out in `text` becomes its id. */
  encode(text: string): number[];
  /** Keeps special tokens and spaces as they are. */
  decode(tokens: readonly number[]): string;
}

/** The tokenizer of a pack or a weights folder. */
export function openTokenizer(directory: string): Tokenizer {
  const [path, configPath] = ["tokenizer.json", "tokenizer_config.json"].map((name) => join(directory, name));
  const definition = readJsonFile(path, Definition, "bad_checkpoint");
  const config = existsSync(configPath) ? readJsonFile(configPath, z.looseObject({}), "bad_checkpoint") : {};
  let pipeline: Pipeline;
  try {
    pipeline = new Pipeline(definition, config);
  } catch (cause) {
    const message = `${path} does not load: ${messageOf(cause)}. Fetch the file again.`;
    throw new EngineError("bad_checkpoint", message, { cause });
  }
  const verbatim = { skip_special_tokens: false, clean_up_tokenization_spaces: false };
  return {
    encode: (text) => pipeline.encode(text, { add_special_tokens: false }).ids,
    decode: (tokens) => (tokens.length === 0 ? "" : pipeline.decode([...tokens], verbatim)),
  };
}
