import { qkNorms, selfAttention, swiglu } from "./blocks.ts";
import type { Loader } from "./loader.ts";
import type { Block } from "./model.ts";

/** A layer of Qwen3 or first-generation Bonsai: Llama's, with each head's query and key normed before RoPE. */
export function qwen3(load: Loader, layer: number): Block[] {
  return [selfAttention(load, layer, { ...load.attention, ...qkNorms(load, layer) }), swiglu(load, layer)];
}
