import type { WindowTokens } from "../golden.ts";
import type { Drafting } from "../worker/spec.ts";
import type { Client, RunReply } from "./client.ts";
import { firstMismatch, type Mismatch } from "./gates.ts";

export interface WindowOptions {
  readonly decodeSteps: number;
  readonly drafting?: Drafting;
  /** Untimed prefills before the timed one. */
  readonly warmPrefills?: number;
  /** Awaited before each of the two timed phases. */
  settle?(): Promise<void>;
}

/** One timed prefill and one timed free run. The clock is the judge's, so it includes JSON and pipes. */
export interface Measured {
  readonly promptTokens: number;
  readonly prefillSeconds: number;
  readonly seedSeconds: number;
  readonly decodeSeconds: number;
  /** The answer to each prefill, the timed one last. */
  readonly prefillTokens: readonly number[];
  readonly seedToken: number;
  readonly run: RunReply;
}

/** Seconds per token. */
export interface Pace {
  readonly prefill: number;
  readonly decode: number;
  readonly decodeWithSeed: number;
}

export function paceOf({ promptTokens, prefillSeconds, seedSeconds, decodeSeconds, run }: Measured): Pace {
  return {
    prefill: prefillSeconds / promptTokens,
    decode: decodeSeconds / run.tokens.length,
    decodeWithSeed: (seedSeconds + decodeSeconds) / run.tokens.length,
  };
}

export async function measureWindow(
  client: Client,
  { prefill_prompt_tokens: prompt_tokens, decode_seed_tokens: seed_tokens }: WindowTokens,
  { decodeSteps, drafting, warmPrefills = 0, settle }: WindowOptions,
): Promise<Measured> {
  const prefillTokens: number[] = [];
  const prefill = async (): Promise<void> => {
    prefillTokens.push((await client.ask({ kind: "prefill", prompt_tokens }, "token")).token);
  };
  await settle?.();
  for (let i = 0; i < warmPrefills; i++) await prefill();
  const prefillStart = performance.now();
  await prefill();
  const prefillEnd = performance.now();
  await client.closePhase(0);

  await settle?.();
  const seedStart = performance.now();
  const seedToken = await client.beginRun(seed_tokens, drafting);
  const seedEnd = performance.now();
  const run = await client.freeRun(decodeSteps);
  const decodeEnd = performance.now();
  await client.closePhase(run.acceptance_lengths.length + 1);
  return {
    promptTokens: prompt_tokens.length,
    prefillSeconds: (prefillEnd - prefillStart) / 1000,
    seedSeconds: (seedEnd - seedStart) / 1000,
    decodeSeconds: (decodeEnd - seedEnd) / 1000,
    prefillTokens,
    seedToken,
    run,
  };
}

export function prefillMismatch({ prefillTokens }: Measured, tokens: WindowTokens): Mismatch | undefined {
  return firstMismatch(
    "timed prefill",
    prefillTokens.map(() => tokens.expected_prefill_token),
    prefillTokens,
  );
}

/** With no tolerance. */
export function windowMismatch(measured: Measured, tokens: WindowTokens): Mismatch | undefined {
  return (
    prefillMismatch(measured, tokens) ??
    firstMismatch("timed seed", [tokens.expected_decode_seed_token], [measured.seedToken]) ??
    firstMismatch("timed decode", tokens.expected_decode_tokens, measured.run.tokens)
  );
}
