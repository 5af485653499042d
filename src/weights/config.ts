import { join } from "node:path";
import { z } from "zod";
import { EngineError } from "../util/errors.ts";
import { checkJson, readJsonFile, readModelJson } from "../util/json-file.ts";
import { inconsistent, requireSameNames, requireSetting } from "./expectations.ts";
import { EMBEDDING, packedModulesOf } from "./inventory.ts";
import { HADAMARD_BLOCK } from "./kernel-sizes.ts";
import { ROTATION_FILE } from "./rotation.ts";
import { geometryOf, textConfigSchema, tokenListSchema } from "./text-config.ts";
import { type Geometry, GROUP } from "./types.ts";

export const CONFIG_FILE = "config.json";
export const GENERATION_CONFIG_FILE = "generation_config.json";

/** What marks a config.json as one of a rotated ternary pack. */
export const FORMAT_SETTINGS = {
  model_type: "prism_hadamard_qwen35",
  schema_version: 2,
  base_model_type: "qwen3_5",
  tensor_namespace: "mlx-vlm-qwen3_5",
  gdn_activation_layout: "grouped",
  hadamard_config: ROTATION_FILE,
} as const;

export const QUANTIZATION = { bits: 2, group_size: GROUP, mode: "affine" } as const;

const moduleSchema = z.object({
  path: z.string(),
  block: z.int(),
  embedding: z.boolean(),
  dtype: z.string(),
});

const configSchema = z.object({
  text_config: textConfigSchema,
  modules: z.array(moduleSchema),
  components: z.object({ text: z.boolean(), mtp: z.boolean() }),
  eos_token_id: tokenListSchema,
});

export interface PackConfig {
  readonly geometry: Geometry;
  /** The end tokens that config.json names. A chat turn's end is only in generation_config.json. */
  readonly endTokens: readonly number[];
  /** The whole file, unknown keys included. */
  readonly json: Readonly<Record<string, unknown>>;
}

/** Reads and checks `config.json` alone. */
export function readConfig(directory: string): PackConfig {
  const path = join(directory, CONFIG_FILE);
  return checkConfig(path, readModelJson(path));
}

/** `path` names the config in an error. */
export function checkConfig(path: string, json: Readonly<Record<string, unknown>>): PackConfig {
  // The format comes first, so that another kind of model is refused as such and not for a missing key.
  for (const [key, value] of Object.entries(FORMAT_SETTINGS)) requireSetting(path, key, json[key], value);
  requireSetting(path, "quantization", json.quantization ?? json.quantization_config, QUANTIZATION);
  requireSetting(path, "quantization_config", json.quantization_config ?? QUANTIZATION, QUANTIZATION);
  requireSetting(path, "tie_word_embeddings", json.tie_word_embeddings ?? false, false);

  const config = checkJson(json, path, configSchema, "bad_checkpoint");
  requireSetting(path, "components.text", config.components.text, true);
  requireSetting(path, "components.mtp", config.components.mtp, false);
  const geometry = geometryOf(path, config.text_config);
  checkModules(path, config.modules, geometry);
  const endTokens = [...config.text_config.eos_token_id, ...config.eos_token_id];
  checkEndTokens(path, endTokens, geometry);
  return { geometry, endTokens, json };
}

/** The end tokens of both config files, in ascending order. */
export function readStopTokens(directory: string, { geometry, endTokens }: PackConfig): number[] {
  const path = join(directory, GENERATION_CONFIG_FILE);
  const { eos_token_id } = readJsonFile(path, z.object({ eos_token_id: tokenListSchema }), "bad_checkpoint");
  checkEndTokens(path, eos_token_id, geometry);
  return [...new Set([...endTokens, ...eos_token_id])].sort((a, b) => a - b);
}

/** The `modules` of config.json, which run from the output head back to the embedding. */
export function moduleRecords(geometry: Geometry): z.infer<typeof moduleSchema>[] {
  return packedModulesOf(geometry)
    .toReversed()
    .map(({ path }) => ({ path, block: HADAMARD_BLOCK, embedding: path === EMBEDDING, dtype: "float16" }));
}

function checkEndTokens(path: string, tokens: readonly number[], { vocab }: Geometry): void {
  const stray = tokens.find((token) => token >= vocab);
  if (stray !== undefined)
    throw inconsistent(path, `eos_token_id ${stray} is outside the vocabulary of ${vocab}`);
}

function checkModules(
  path: string,
  records: readonly z.infer<typeof moduleSchema>[],
  geometry: Geometry,
): void {
  const modules = packedModulesOf(geometry);
  const uneven = modules.find(({ inputs }) => inputs % HADAMARD_BLOCK !== 0);
  if (uneven) {
    throw new EngineError(
      "unsupported_model",
      `${path}: text_config gives ${uneven.path} ${uneven.inputs} inputs, which is not a multiple of the ` +
        `Hadamard block of ${HADAMARD_BLOCK}. Use a pack whose widths are.`,
    );
  }
  requireSameNames(
    path,
    "modules",
    records.map((record) => record.path),
    modules.map((module) => module.path),
  );
  for (const record of records) {
    requireSetting(path, `the Hadamard block of module ${record.path}`, record.block, HADAMARD_BLOCK);
    requireSetting(path, `the dtype of module ${record.path}`, record.dtype, "float16");
    if (record.embedding !== (record.path === EMBEDDING)) {
      throw inconsistent(path, `module ${record.path} has "embedding": ${record.embedding}`);
    }
  }
}
