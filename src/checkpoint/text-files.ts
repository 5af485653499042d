import { existsSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import { EngineError } from "../errors.ts";
import { readJsonFile } from "./json-file.ts";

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
  const [path, configPath] = ["tokenizer.json", "tokenizer_config.json"].map((name) => join(model, name));
  const definition = readJsonFile(path, Definition, "bad_checkpoint");
  const config = existsSync(configPath) ? readJsonFile(configPath, z.looseObject({}), "bad_checkpoint") : {};
  return { path, definition, config };
}

/** The Jinja source. */
export function readChatTemplate(model: string): string {
  const path = join(model, "chat_template.jinja");
  if (existsSync(path)) return readFileSync(path, "utf8");
  throw new EngineError("bad_checkpoint", `There is no ${path}. Fetch the model again.`);
}
