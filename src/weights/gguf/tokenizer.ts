import { z } from "zod";
import { natural, quote } from "../../util/json-file.ts";
import { EXACT_MATCHING, qwenPipeline } from "../byte-level.ts";
import type { TokenizerFiles } from "../text-files.ts";
import { type BlockFile, damaged } from "./block-file.ts";
import { type Keys, readKeys, requireKeys } from "./keys.ts";
import { readQ27Tokenizer } from "./q27.ts";

const PREFIX = "tokenizer.ggml";

/** The model stops at either, but a GGUF names only one as its end. */
const STOP_TEXTS = ["<|endoftext|>", "<|im_end|>"];

/** Values of `token_type`. Any other marks a row with no text. */
const [ORDINARY, SPECIAL, ADDED] = [1, 3, 4];

const TOKEN_KEYS = { tokens: z.array(z.string()), eos_token_id: natural };

function keysOf(file: BlockFile): Keys {
  return file.format === "q27" ? { path: file.path, metadata: readQ27Tokenizer(file.path) } : file;
}

/** In ascending order. */
export function stopTokensOf(file: BlockFile): number[] {
  const { tokens, eos_token_id } = readKeys(keysOf(file), PREFIX, TOKEN_KEYS);
  const named = STOP_TEXTS.map((text) => tokens.lastIndexOf(text)).filter((id) => id >= 0);
  return [...new Set([eos_token_id, ...named])].sort((a, b) => a - b);
}

/** The one that the file itself names. */
export function endTokenOf(file: BlockFile): number {
  return readKeys(keysOf(file), PREFIX, { eos_token_id: natural }).eos_token_id;
}

/** The tokenizer.json and tokenizer_config.json that a file's token lists stand for. */
export function tokenizerOf(file: BlockFile): TokenizerFiles {
  const keys = keysOf(file);
  const usual = file.metadata["general.architecture"] === "qwen3" ? "qwen2" : "qwen35";
  const given = keys.metadata[`${PREFIX}.pre`];
  const pre = given === "qwen2" || given === "qwen35" ? given : usual;
  requireKeys(keys, PREFIX, { model: "gpt2", pre, add_bos_token: false });
  const lists = { ...TOKEN_KEYS, token_type: z.array(z.int()), merges: z.array(z.string()) };
  const { tokens, token_type: types, merges, eos_token_id } = readKeys(keys, PREFIX, lists);
  if (types.length !== tokens.length)
    throw damaged(file.path, `its tokenizer has ${tokens.length} tokens, but ${types.length} token types`);

  const vocab: Record<string, number> = Object.create(null);
  const added: TokenizerFiles["definition"]["added_tokens"] = [];
  for (const [id, content] of tokens.entries()) {
    if (types[id] === SPECIAL || types[id] === ADDED) {
      added.push({ id, content, ...EXACT_MATCHING, special: types[id] === SPECIAL });
    } else if (types[id] === ORDINARY) {
      if (content in vocab) throw damaged(file.path, `its tokenizer has the token ${quote(content)} twice`);
      vocab[content] = id;
    }
  }
  const definition = {
    version: "1.0",
    added_tokens: added,
    ...qwenPipeline(pre),
    model: { type: "BPE", vocab, merges },
  };
  const config = {
    tokenizer_class: "PreTrainedTokenizerFast",
    add_bos_token: false,
    eos_token: tokens[eos_token_id],
    clean_up_tokenization_spaces: false,
  };
  return { path: file.path, definition, config };
}

export function templateOf(file: BlockFile): string | undefined {
  return readKeys(file, "tokenizer", { chat_template: z.string().optional() }).chat_template;
}
