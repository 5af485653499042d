// RoPE as Hugging Face configs spell it: `rope_parameters`, or the older `rope_theta` and `rope_scaling`.

import { z } from "zod";
import { EngineError } from "../util/errors.ts";
import { checkJson, count, quote } from "../util/json-file.ts";
import { requireSetting } from "./expectations.ts";
import type { RopeScaling } from "./types.ts";

const positive = z.number().positive();
const factor = z.number().min(1);

const yarnSchema = z.looseObject({
  factor,
  original_max_position_embeddings: count.nullish(),
  beta_fast: positive.nullish(),
  beta_slow: positive.nullish(),
  attention_factor: positive.nullish(),
});

const llama3Schema = z
  .object({
    factor,
    original_max_position_embeddings: count,
    low_freq_factor: positive,
    high_freq_factor: positive,
  })
  .refine(
    (given) => given.high_freq_factor > given.low_freq_factor,
    "high_freq_factor must exceed low_freq_factor",
  );

/** YaRN with the paper's defaults. */
export function yarn(factor: number, originalLength: number): Extract<RopeScaling, { type: "yarn" }> {
  const attentionFactor = 1 + 0.1 * Math.log(factor);
  return { type: "yarn", factor, originalLength, fastTurns: 32, slowTurns: 1, attentionFactor };
}

/** Undefined for plain RoPE. `maxPositions` is YaRN's original length where the config names none. */
export function ropeScalingOf(
  path: string,
  rope: Readonly<Record<string, unknown>>,
  maxPositions: number,
): RopeScaling | undefined {
  const type = rope.rope_type ?? rope.type ?? "default";
  const read = <T>(schema: z.ZodType<T>): T =>
    checkJson(rope, `${path}: RoPE scaling`, schema, "bad_checkpoint");
  switch (type) {
    case "default":
      return undefined;
    case "linear":
      return { type: "linear", factor: read(z.object({ factor })).factor };
    case "llama3": {
      const given = read(llama3Schema);
      return {
        type: "llama3",
        factor: given.factor,
        originalLength: given.original_max_position_embeddings,
        fastTurns: given.high_freq_factor,
        slowTurns: given.low_freq_factor,
      };
    }
    case "yarn": {
      const given = read(yarnSchema);
      for (const [key, value] of Object.entries({ mscale: null, mscale_all_dim: null, truncate: true }))
        requireSetting(path, `YaRN's ${key}`, given[key] ?? value, value);
      const usual = yarn(given.factor, given.original_max_position_embeddings ?? maxPositions);
      return {
        ...usual,
        fastTurns: given.beta_fast ?? usual.fastTurns,
        slowTurns: given.beta_slow ?? usual.slowTurns,
        attentionFactor: given.attention_factor ?? usual.attentionFactor,
      };
    }
  }
  throw new EngineError(
    "unsupported_model",
    `${path}: the RoPE type is ${quote(type)}. Use a model whose type is "default", "linear", "llama3" or "yarn".`,
  );
}
