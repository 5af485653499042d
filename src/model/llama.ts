import { selfAttention, swiglu } from "./blocks.ts";
import type { Loader } from "./loader.ts";
import type { Block } from "./model.ts";

/** A layer of Llama or SmolLM2: grouped-query attention with RoPE, then a SwiGLU MLP. */
export function llama(load: Loader, layer: number): Block[] {
  return [selfAttention(load, layer, load.attention), swiglu(load, layer)];
}
