import type { Client, RunReply } from "./client.ts";
import { firstMismatch, type Mismatch } from "./gates.ts";
import type { WindowTokens } from "./golden.ts";

/** One timed prefill and one timed free run. The clock is the judge's, so it includes JSON and pipes. */
export interface Measured {
  readonly promptTokens: number;
  readonly prefillSeconds: number;
  readonly seedSeconds: number;
  readonly decodeSeconds: number;
  readonly prefillToken: number;
  readonly seedToken: number;
  readonly run: RunReply;
}

export async function measureWindow(client: Client, tokens: WindowTokens, count: number): Promise<Measured> {
  const { prefill_prompt_tokens: prompt_tokens, decode_seed_tokens: seed_tokens } = tokens;
  const prefillStart = performance.now();
  const prefill = await client.ask({ kind: "prefill", prompt_tokens }, "token");
  const prefillEnd = performance.now();
  await client.closePhase(0);

  const seedStart = performance.now();
  const seed = await client.ask({ kind: "free_decode_begin", seed_tokens }, "seed_token");
  const seedEnd = performance.now();
  const run = await client.freeRun(count);
  const decodeEnd = performance.now();
  await client.closePhase(run.acceptance_lengths.length + 1);
  return {
    promptTokens: prompt_tokens.length,
    prefillSeconds: (prefillEnd - prefillStart) / 1000,
    seedSeconds: (seedEnd - seedStart) / 1000,
    decodeSeconds: (decodeEnd - seedEnd) / 1000,
    prefillToken: prefill.token,
    seedToken: seed.seed_token,
    run,
  };
}

/** A local window has no tolerance. */
export function windowMismatch(measured: Measured, tokens: WindowTokens): Mismatch | undefined {
  return (
    firstMismatch("timed prefill", [tokens.expected_prefill_token], [measured.prefillToken]) ??
    firstMismatch("timed seed", [tokens.expected_decode_seed_token], [measured.seedToken]) ??
    firstMismatch("timed decode", tokens.expected_decode_tokens, measured.run.tokens)
  );
}
