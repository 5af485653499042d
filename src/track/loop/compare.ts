// Times two builds of the worker against each other.

import { table } from "../../eval/speed-report.ts";
import { EngineError } from "../../util/errors.ts";
import { type Golden, windowTokens } from "../golden.ts";
import { Client } from "../judge/client.ts";
import { gainsOf } from "../judge/composite.ts";
import { describeMismatch, emptyVerdict, type JudgeOptions, runGates } from "../judge/judge.ts";
import { measureWindow, type TokenTimes, tokenTimesOf, windowMismatch } from "../judge/window.ts";
import type { Transport } from "../judge/worker-process.ts";
import type { Track } from "../track.ts";
import { CONFIDENCE, type Interval, intervalOf, verdictOf } from "./interval.ts";

/** The fastest of these counts, since whatever disturbs a window slows it. The first also warms the worker up. */
const WINDOWS = 3;

const GAINS = ["prefill", "decode", "composite"] as const;

export interface Side {
  readonly name: string;
  start(): Transport;
  readonly options: JudgeOptions;
}

/** Times one leg. The first of each side is also `gated`. */
export type Leg = (gated: boolean) => Promise<TokenTimes>;

export interface Comparison extends Readonly<Record<(typeof GAINS)[number], Interval>> {
  readonly pairs: readonly { readonly reference: TokenTimes; readonly candidate: TokenTimes }[];
}

/** Each leg is a new process, since one keeps its luck with memory and clocks for as long as it lives. */
export function legOf({ name, start, options }: Side, golden: Golden): Leg {
  const fail = (reason: string): never => {
    throw new EngineError("worker_failure", `The tokens of ${name} are wrong, so it is not timed. ${reason}`);
  };
  const tokens = windowTokens(golden);
  return async (gated) => {
    await using worker = start();
    const client = await Client.greet(worker);
    const verdict = emptyVerdict();
    if (gated && !(await runGates(client, golden, options, verdict))) fail(verdict.error);
    await options.settle?.();
    const timings: TokenTimes[] = [];
    while (timings.length < WINDOWS) {
      const measured = await measureWindow(client, tokens, { ...options, settle: undefined });
      const mismatch = windowMismatch(measured, tokens);
      if (mismatch) fail(describeMismatch(mismatch));
      timings.push(tokenTimesOf(measured));
    }
    const fastest = (key: keyof TokenTimes): number => Math.min(...timings.map((times) => times[key]));
    return {
      prefill: fastest("prefill"),
      decode: fastest("decode"),
      decodeWithSeed: fastest("decodeWithSeed"),
    };
  };
}

/** The sides take turns to go first, so that a machine that is warming up favours neither. */
export async function compare(
  track: Track,
  legs: { readonly reference: Leg; readonly candidate: Leg },
  count: number,
  say: (line: string) => void,
): Promise<Comparison> {
  const pairs: Comparison["pairs"][number][] = [];
  for (let nth = 0; nth < count; nth++) {
    const gated = nth === 0;
    const pair =
      nth % 2 === 0
        ? { candidate: await legs.candidate(gated), reference: await legs.reference(gated) }
        : { reference: await legs.reference(gated), candidate: await legs.candidate(gated) };
    pairs.push(pair);
    const gains = gainsOf(track, pair.reference, pair.candidate);
    say(`Pair ${nth + 1} of ${count}: ${GAINS.map((key) => `${key} ${gains[key].toFixed(3)}`).join(", ")}`);
  }
  const gains = pairs.map(({ reference, candidate }) => gainsOf(track, reference, candidate));
  const [prefill, decode, composite] = GAINS.map((key) => intervalOf(gains.map((gain) => gain[key])));
  return { prefill, decode, composite, pairs };
}

export function formatComparison(comparison: Comparison): string[] {
  const rows = GAINS.map((key) => {
    const { estimate, low, high } = comparison[key];
    return [key, estimate.toFixed(3), `${low.toFixed(3)} to ${high.toFixed(3)}`, verdictOf(comparison[key])];
  });
  return table([["", "gain", `${100 * CONFIDENCE}% interval`, ""], ...rows]);
}
