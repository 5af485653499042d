// The pre-norm blocks that the architectures share.

import type { AttentionWeights } from "../graph/ops.ts";
import { linear, normed } from "./linear.ts";
import type { Loader } from "./loader.ts";
import type { Block } from "./model.ts";

/** h + o(attention(q(u), k(u), v(u))), with u = norm(h). */
export function selfAttention(load: Loader, layer: number, weights: AttentionWeights): Block {
  const path = `model.layers.${layer}.self_attn`;
  const norm = load.norm(`model.layers.${layer}.input_layernorm`);
  const qkvProj = load.linear(`${path}.q_proj`, `${path}.k_proj`, `${path}.v_proj`);
  const outProj = load.linear(`${path}.o_proj`);
  return (g, h, step, state) => {
    const qkv = linear(g, h, qkvProj, step.phase, normed(norm));
    return linear(g, g.attention(step, qkv, weights, state.cache(layer)), outProj, step.phase, {
      residual: h,
    });
  };
}

/** The RMS norms that Qwen's models apply to each head's query and key. */
export function qkNorms(
  load: Loader,
  layer: number,
): Required<Pick<AttentionWeights, "queryNorm" | "keyNorm">> {
  const path = `model.layers.${layer}.self_attn`;
  return { queryNorm: load.norm(`${path}.q_norm`), keyNorm: load.norm(`${path}.k_norm`) };
}

/** h + down(silu(gate(u)) * up(u)), with u = norm(h). */
export function swiglu(load: Loader, layer: number): Block {
  const path = `model.layers.${layer}.mlp`;
  const norm = load.norm(`model.layers.${layer}.post_attention_layernorm`);
  const gateUp = load.gateUp(`${path}.gate_proj`, `${path}.up_proj`);
  const down = load.linear(`${path}.down_proj`);
  return (g, h, { phase }) =>
    linear(g, linear(g, h, gateUp, phase, normed(norm)), down, phase, { residual: h });
}
