/** What the attention layers of each `model_type` store. model/ has a file of equations for each. */
export const ARCHITECTURES = {
  llama: { gated: false, qkNorm: false },
  qwen3: { gated: false, qkNorm: true },
  qwen3_5: { gated: true, qkNorm: true },
} as const;

export type Architecture = keyof typeof ARCHITECTURES;
