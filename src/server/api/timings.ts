import type { Usage } from "../../chat/types.ts";

/** An extension to every API's last event, under llama.cpp's names, which many chat clients show. */
export function timingsOf({ prompt, cached, generated, prefillMs, decodeMs, drafted, accepted }: Usage) {
  const rate = (tokens: number, ms: number) => (ms > 0 ? (1000 * tokens) / ms : 0);
  return {
    cache_n: cached,
    prompt_n: prompt - cached,
    prompt_ms: prefillMs,
    prompt_per_second: rate(prompt - cached, prefillMs),
    predicted_n: generated,
    predicted_ms: decodeMs,
    // The first token comes from the prefill.
    predicted_per_second: rate(generated - 1, decodeMs),
    draft_n: drafted,
    draft_n_accepted: accepted,
  };
}
