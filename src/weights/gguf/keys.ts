import { z } from "zod";
import { checkJson, count } from "../../util/json-file.ts";
import { requireSetting } from "../expectations.ts";
import type { Contents } from "./block-file.ts";

/** A file's metadata, and the path that names it in an error. */
export type Keys = Pick<Contents, "metadata"> & { readonly path: string };

/** An F32 as the shortest decimal that rounds to it, which is what the converter read from config.json. */
const decimal = z
  .number()
  .positive()
  .transform((value) => {
    const candidates = Array.from({ length: 9 }, (_, digits) => Number(value.toPrecision(digits + 1)));
    return candidates.find((candidate) => Math.fround(candidate) === value) ?? value;
  });

/** What the model and both drafters say of a layer, after their architecture's prefix. */
export const LAYER_KEYS = {
  block_count: count,
  embedding_length: count,
  feed_forward_length: count,
  "attention.head_count": count,
  "attention.head_count_kv": count,
  "attention.key_length": count,
  "attention.layer_norm_rms_epsilon": decimal,
  "rope.freq_base": decimal,
};

/** The keys of `shape` after `prefix`. Errors give a key's whole name. */
export function readKeys<Shape extends z.ZodRawShape>(
  { path, metadata }: Keys,
  prefix: string,
  shape: Shape,
): z.infer<z.ZodObject<Shape>> {
  const values = Object.fromEntries(Object.keys(shape).map((key) => [key, metadata[`${prefix}.${key}`]]));
  const schema = z.record(z.string(), z.object(shape));
  return checkJson({ [prefix]: values }, path, schema, "bad_checkpoint")[prefix];
}

/** Each of `settings` may be left out, and then has the value shown. */
export function requireKeys({ path, metadata }: Keys, prefix: string, settings: Keys["metadata"]): void {
  for (const [key, value] of Object.entries(settings))
    requireSetting(path, `${prefix}.${key}`, metadata[`${prefix}.${key}`] ?? value, value);
}

/** LAYER_KEYS under the names of config.json. */
export function layerConfig(keys: z.infer<z.ZodObject<typeof LAYER_KEYS>>): Record<string, unknown> {
  return {
    hidden_size: keys.embedding_length,
    intermediate_size: keys.feed_forward_length,
    num_attention_heads: keys["attention.head_count"],
    num_key_value_heads: keys["attention.head_count_kv"],
    head_dim: keys["attention.key_length"],
    rms_norm_eps: keys["attention.layer_norm_rms_epsilon"],
  };
}

/** Keys that would change YaRN's formula, with the values at which they do not. */
const PLAIN_YARN = { attn_factor: 1, yarn_attn_factor: 1, yarn_log_multiplier: 0, yarn_ext_factor: 1 };

/** The `rope_scaling` of config.json. As in llama.cpp, a factor that has no type is linear. */
export function ropeScalingConfig(file: Keys, architecture: string): Record<string, unknown> | null {
  const prefix = `${architecture}.rope.scaling`;
  const keys = readKeys(file, prefix, {
    type: z.string().default("linear"),
    factor: z.literal(0).or(decimal).optional(),
    original_context_length: count.optional(),
    yarn_beta_fast: decimal.optional(),
    yarn_beta_slow: decimal.optional(),
  });
  requireKeys(file, prefix, PLAIN_YARN);
  if (keys.type === "none" || (keys.factor || 1) === 1) return null;
  return {
    rope_type: keys.type,
    factor: keys.factor,
    original_max_position_embeddings: keys.original_context_length,
    beta_fast: keys.yarn_beta_fast,
    beta_slow: keys.yarn_beta_slow,
  };
}
