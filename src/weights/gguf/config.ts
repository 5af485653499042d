import { z } from "zod";
import { EngineError } from "../../util/errors.ts";
import { checkJson, count, natural, quote } from "../../util/json-file.ts";
import { checkConfig, FORMAT_SETTINGS, moduleRecords, type PackConfig, QUANTIZATION } from "../config.ts";
import { CONV_TAPS, DELTA_HEAD } from "../kernel-sizes.ts";
import { hasRotation, ROTATION_PREFIX } from "../rotation.ts";
import { geometryOf, QWEN3_5_HEAD, ROPE_SETTINGS, TEXT_SETTINGS, textConfigSchema } from "../text-config.ts";
import { type BlockFile, damaged } from "./block-file.ts";
import { LAYER_KEYS, layerConfig, readKeys, requireKeys } from "./keys.ts";
import { type FileRole, roleOf } from "./open.ts";

export const ARCHITECTURE = "qwen35";

const EDITIONS = "Use a PQ2_0 or PTQ1_0 file of prism-ml/Ternary-Bonsai-2-27B-gguf.";

const NOT_A_MODEL: Record<Exclude<FileRole, "model">, string> = {
  mtp: "an MTP head alone. Pass it as --drafter",
  dflash: "a DFlash drafter. Pass it as --drafter",
  vision: "a vision tower. Keep it in the model's folder, where it is found",
};

const SETTINGS = {
  "attention.key_length": QWEN3_5_HEAD,
  "attention.value_length": QWEN3_5_HEAD,
  "ssm.state_size": DELTA_HEAD,
  "ssm.conv_kernel": CONV_TAPS,
  "rope.scaling.type": "none",
};

const MODEL_KEYS = {
  ...LAYER_KEYS,
  context_length: count,
  full_attention_interval: count.default(4),
  nextn_predict_layers: natural.default(0),
  "rope.dimension_count": count,
  "rope.dimension_sections": z.tuple([natural, natural, natural], z.literal(0)),
  "ssm.group_count": count,
  "ssm.time_step_rank": count,
};

/** Refuses any file but a rotated model of the right architecture, saying what it is. */
export function requireRotatedModel(file: BlockFile): void {
  const refuse = (fault: string): EngineError =>
    new EngineError("unsupported_model", `${file.path} ${fault}`);
  const role = roleOf(file);
  if (role !== "model") throw refuse(`holds ${NOT_A_MODEL[role]}, and name the model's own file here.`);
  const architecture = file.metadata["general.architecture"];
  if (architecture !== ARCHITECTURE)
    throw refuse(
      `has the architecture ${quote(architecture)}, but mlxfast runs only "${ARCHITECTURE}". ${EDITIONS}`,
    );
  if (hasRotation(file.metadata)) return;
  if (!file.tensors.values().some(({ type }) => type === "PQ2_0" || type === "PTQ1_0"))
    throw refuse(`is an ordinary, unrotated model: it has no ${ROTATION_PREFIX}* metadata. ${EDITIONS}`);
  throw new EngineError(
    "bad_checkpoint",
    `${file.path} has ternary weights but lacks the rotation metadata (${ROTATION_PREFIX}*), without which ` +
      `Bonsai 2 gives nonsense. It is an earlier Bonsai, or a tool dropped the keys. ${EDITIONS}`,
  );
}

/** The `text_config` that a `qwen35` file stands for, but for its vocabulary. An MTP head's block is no layer. */
export function textConfigOf(file: BlockFile): Record<string, unknown> & { num_hidden_layers: number } {
  requireKeys(file, ARCHITECTURE, SETTINGS);
  const keys = readKeys(file, ARCHITECTURE, MODEL_KEYS);
  const rotaryFactor = keys["rope.dimension_count"] / QWEN3_5_HEAD;
  return {
    ...TEXT_SETTINGS,
    ...layerConfig(keys),
    num_hidden_layers: keys.block_count - keys.nextn_predict_layers,
    full_attention_interval: keys.full_attention_interval,
    linear_num_key_heads: keys["ssm.group_count"],
    linear_num_value_heads: keys["ssm.time_step_rank"],
    max_position_embeddings: keys.context_length,
    rope_parameters: {
      ...ROPE_SETTINGS,
      rope_theta: keys["rope.freq_base"],
      partial_rotary_factor: rotaryFactor,
      mrope_section: keys["rope.dimension_sections"].slice(0, 3),
    },
  };
}

/** The config.json of the same model as an MLX pack, checked as that would be. */
export function packConfigOf(file: BlockFile, stopTokens: readonly number[]): PackConfig {
  const embedding = file.tensors.get("token_embd.weight");
  if (!embedding) throw damaged(file.path, "tensor token_embd.weight is missing");
  const text = { ...textConfigOf(file), vocab_size: embedding.shape[0], eos_token_id: stopTokens };
  const geometry = geometryOf(file.path, checkJson(text, file.path, textConfigSchema, "bad_checkpoint"));
  return checkConfig(file.path, {
    ...FORMAT_SETTINGS,
    text_config: { ...text, layer_types: geometry.layers },
    modules: moduleRecords(geometry),
    quantization: QUANTIZATION,
    components: { text: true, vision: false, mtp: false },
    tie_word_embeddings: false,
  });
}
