// GGUF's name for each parameter of the MLX checkpoints.

import type { Architecture } from "../architectures.ts";

type Names = Readonly<Record<string, string>>;

const LAYER: Names = {
  input_layernorm: "attn_norm",
  post_attention_layernorm: "post_attention_norm",
  "mlp.gate_proj": "ffn_gate",
  "mlp.up_proj": "ffn_up",
  "mlp.down_proj": "ffn_down",
  "self_attn.q_proj": "attn_q",
  "self_attn.k_proj": "attn_k",
  "self_attn.v_proj": "attn_v",
  "self_attn.o_proj": "attn_output",
  "self_attn.q_norm": "attn_q_norm",
  "self_attn.k_norm": "attn_k_norm",
};

const TARGET: Names = {
  ...LAYER,
  "model.embed_tokens": "token_embd",
  "model.norm": "output_norm",
  lm_head: "output",
  "linear_attn.in_proj_qkv": "attn_qkv",
  "linear_attn.in_proj_z": "attn_gate",
  "linear_attn.in_proj_a": "ssm_alpha",
  "linear_attn.in_proj_b": "ssm_beta",
  "linear_attn.conv1d": "ssm_conv1d",
  "linear_attn.A_log": "ssm_a",
  "linear_attn.dt_bias": "ssm_dt.bias",
  "linear_attn.norm": "ssm_norm",
  "linear_attn.out_proj": "ssm_out",
};

const TRANSFORMER: Names = { ...TARGET, post_attention_layernorm: "ffn_norm" };

const MTP: Names = {
  ...LAYER,
  fc: "nextn.eh_proj",
  pre_fc_norm_embedding: "nextn.enorm",
  pre_fc_norm_hidden: "nextn.hnorm",
  norm: "nextn.shared_head_norm",
};

const DFLASH: Names = {
  ...LAYER,
  post_attention_layernorm: "ffn_norm",
  fc: "fc",
  hidden_norm: "enc.output_norm",
  norm: "output_norm",
  "attention_conv.base_kernel": "attn_conv_base",
  "attention_conv.kernel_projection": "attn_conv_proj",
  "mlp_conv.base_kernel": "ffn_conv_base",
  "mlp_conv.kernel_projection": "ffn_conv_proj",
  "candidate_selector.hidden_projection": "selector_hidden",
  "candidate_selector.predecessor_codebook": "selector_predecessor",
  "candidate_selector.successor_codebook": "selector_successor",
};

const VISION: Names = {
  "patch_embed.proj": "v.patch_embd",
  pos_embed: "v.position_embd",
  norm1: "ln1",
  norm2: "ln2",
  "attn.qkv": "attn_qkv",
  "attn.proj": "attn_out",
  "mlp.linear_fc1": "ffn_up",
  "mlp.linear_fc2": "ffn_down",
  "merger.norm": "v.post_ln",
  "merger.linear_fc1": "mm.0",
  "merger.linear_fc2": "mm.2",
};

const PARTS = /^(?:(?:model\.layers|layers|blocks)\.(\d+)\.)?(.+?)(\.weight|\.bias)?$/;

/** A parameter's path leaves out the `.weight` of a matrix. */
export function tensorOf({ kind, path }: { readonly kind: string; readonly path: string }): string {
  return kind === "floats" ? path : `${path}.weight`;
}

export function targetName(tensor: string, architecture: Architecture = "qwen3_5"): string {
  return translate(architecture === "qwen3_5" ? TARGET : TRANSFORMER, tensor, (layer) => `blk.${layer}.`);
}

/** Without the prefix of the head's block. */
export function mtpName(tensor: string): string {
  return translate(MTP, tensor, () => "");
}

export function dflashName(tensor: string): string {
  return translate(DFLASH, tensor, (layer) => `blk.${layer}.`);
}

export function visionName(tensor: string): string {
  return translate(VISION, tensor, (layer) => `v.blk.${layer}.`);
}

function translate(names: Names, tensor: string, prefixOf: (layer: string) => string): string {
  const [, layer, stem, suffix = ""] = PARTS.exec(tensor) ?? [];
  if (!Object.hasOwn(names, stem)) throw new RangeError(`GGUF has no name for ${tensor}.`);
  return (layer === undefined ? "" : prefixOf(layer)) + names[stem] + suffix;
}
