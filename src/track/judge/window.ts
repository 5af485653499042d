import type { WindowTokens } from "../golden.ts";
import type { Drafting } from "../worker/spec.ts";
import type { Client, RunReply } from "./client.ts";
import { firstMismatch, type Mismatch } from "./gates.ts";

export interface WindowOptions {
  readonly decodeSteps: number;
  readonly drafting?: Drafting;
  /** Untimed prefills before the timed ones. */
  readonly warmPrefills?: number;
  /** The median of these counts. The default is 1. */
  readonly timedPrefills?: number;
  /** Awaited before each of the two timed phases. */
  settle?(): Promise<void>;
}

/** One timed prefill and one timed free run. The clock is the judge's, so it includes JSON and pipes. */
export interface Measured {
  readonly promptTokens: number;
  readonly prefillSeconds: number;
  readonly seedSeconds: number;
  readonly decodeSeconds: number;
  /** The answer to each prefill, the timed ones last. */
  readonly prefillTokens: readonly number[];
  readonly seedToken: number;
  readonly run: RunReply;
}

/** Seconds per token. */
export interface TokenTimes {
  readonly prefill: number;
  readonly decode: number;
  readonly decodeWithSeed: number;
}

export function tokenTimesOf({
  promptTokens,
  prefillSeconds,
  seedSeconds,
  decodeSeconds,
  run,
}: Measured): TokenTimes {
  return {
    prefill: prefillSeconds / promptTokens,
    decode: decodeSeconds / run.tokens.length,
    decodeWithSeed: (seedSeconds + decodeSeconds) / run.tokens.length,
  };
}

export async function measureWindow(
  client: Client,
  { prefill_prompt_tokens: prompt_tokens, decode_seed_tokens: seed_tokens }: WindowTokens,
  { decodeSteps, drafting, warmPrefills = 0, timedPrefills = 1, settle }: WindowOptions,
): Promise<Measured> {
  const prefillTokens: number[] = [];
  const prefill = async (): Promise<void> => {
    prefillTokens.push((await client.ask({ kind: "prefill", prompt_tokens }, "token")).token);
  };
  await settle?.();
  for (let i = 0; i < warmPrefills; i++) await prefill();
  const prefillMs: number[] = [];
  for (let i = 0; i < timedPrefills; i++) {
    const start = performance.now();
    await prefill();
    prefillMs.push(performance.now() - start);
  }
  prefillMs.sort((a, b) => a - b);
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
    prefillSeconds: (prefillMs[(timedPrefills - 1) >> 1] + prefillMs[timedPrefills >> 1]) / 2000,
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
