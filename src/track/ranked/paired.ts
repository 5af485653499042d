// The paired run: a serial control leg and then a candidate leg, several times over, never both at once.

import { type Golden, type WindowTokens, windowTokens } from "../golden.ts";
import { Client, violation } from "../judge/client.ts";
import {
  ceilingFault,
  countedPairs,
  floorFault,
  type Gains,
  gainsOf,
  lowerMedian,
  seedFault,
} from "../judge/composite.ts";
import { firstMismatch, type Mismatch } from "../judge/gates.ts";
import {
  describeMismatch,
  emptyVerdict,
  type JudgeOptions,
  recordFailure,
  runGates,
  type Verdict,
} from "../judge/judge.ts";
import { replay } from "../judge/near-tie.ts";
import {
  type Measured,
  measureWindow,
  prefillMismatch,
  tokenTimesOf,
  type WindowOptions,
  windowMismatch,
} from "../judge/window.ts";
import type { Transport } from "../judge/worker-process.ts";
import type { Track } from "../track.ts";
import { bandFault, type Calibration } from "./calibration.ts";

/** Boots a resident and attaches a worker to it. Disposing the transport ends both. */
export type Leg = () => Promise<Transport>;

/** One prompt's goldens. The candidate's may be one recorded for its depth. */
export interface PairedPrompt {
  readonly name: string;
  readonly control: Golden;
  readonly candidate: Golden;
}

export interface PairedOptions extends Omit<JudgeOptions, "strict" | "warmPrefills"> {
  readonly track: Track;
  readonly control: Leg;
  readonly candidate: Leg;
  /** The pairs take these in turn. */
  readonly prompts: readonly PairedPrompt[];
  /** Checked on a fresh candidate, unless it is the scored pair's golden. */
  readonly hidden?: Golden;
  readonly calibration?: Calibration;
  /** Whether a gain under its floor or over its ceiling fails the run. */
  readonly floors: boolean;
}

interface Pair {
  readonly prompt: PairedPrompt;
  readonly control: Measured;
  readonly candidate: Measured;
  readonly gains: Gains;
}

export interface PairedVerdict extends Verdict {
  readonly pairs: Pair[];
  scored?: Pair;
  /** Undefined without a calibration. */
  withinBand?: boolean;
  /** Timed tokens, over all pairs, that were not the reference's argmax. */
  tokenMismatches: number;
}

/** A window that is thrown away, then the one that counts. */
async function measureLeg(
  client: Client,
  tokens: WindowTokens,
  track: Track,
  options: WindowOptions,
): Promise<Measured> {
  await measureWindow(client, tokens, { ...options, settle: undefined, warmPrefills: 0 });
  const { official_prefill_warmup_runs: warmPrefills, official_prefill_timed_runs: timedPrefills } = track;
  const measured = await measureWindow(client, tokens, { ...options, warmPrefills, timedPrefills });
  const fault = seedFault(track, measured);
  return fault ? violation(fault) : measured;
}

/** A serial leg, which must match its golden exactly. */
export async function measureControl(
  leg: Leg,
  golden: Golden,
  track: Track,
  options: WindowOptions,
): Promise<Measured> {
  await using worker = await leg();
  const tokens = windowTokens(golden);
  const measured = await measureLeg(await Client.greet(worker), tokens, track, {
    ...options,
    drafting: undefined,
  });
  const mismatch = windowMismatch(measured, tokens);
  return mismatch ? violation(`The control leg left its golden. ${describeMismatch(mismatch)}`) : measured;
}

function reject(verdict: Verdict, mismatch: Mismatch, reason: string): never {
  verdict.mismatch = mismatch;
  return violation(reason);
}

/** The last candidate stays up for the gates of the scored pair's golden. */
async function runPair(index: number, options: PairedOptions, verdict: PairedVerdict): Promise<void> {
  const { track, prompts, calibration, onStage } = options;
  const prompt = prompts[index % prompts.length];
  const label = `Pair ${index + 1} of ${track.official_pairs}, ${prompt.name}`;
  onStage?.(`${label}: the control leg`);
  const control = await measureControl(options.control, prompt.control, track, options);
  const band = calibration?.prompts.find((band) => band.prompt === prompt.name);
  if (calibration && band) {
    const fault = bandFault(track, calibration, band, tokenTimesOf(control));
    verdict.withinBand = !fault;
    if (fault) violation(fault);
  }

  onStage?.(`${label}: the candidate leg`);
  await using worker = await options.candidate();
  const client = await Client.greet(worker);
  verdict.hello = client.hello;
  const tokens = windowTokens(prompt.candidate);
  const candidate = await measureLeg(client, tokens, track, options);
  verdict.measured = candidate;
  verdict.peakRamGb = Math.max(verdict.peakRamGb, client.peakRamGb);
  const mismatch = prefillMismatch(candidate, tokens);
  if (mismatch) reject(verdict, mismatch, describeMismatch(mismatch));
  verdict.pairs.push({
    prompt,
    control,
    candidate,
    gains: gainsOf(track, tokenTimesOf(control), tokenTimesOf(candidate)),
  });
  if (verdict.pairs.length < track.official_pairs) return;

  verdict.scored = lowerMedian(verdict.pairs);
  verdict.measured = verdict.scored.candidate;
  await runGates(client, verdict.scored.prompt.candidate, { ...options, strict: true }, verdict);
}

async function checkHidden(options: PairedOptions, verdict: PairedVerdict): Promise<void> {
  const { hidden } = options;
  if (!hidden || Bun.deepEquals(hidden, verdict.scored?.prompt.candidate)) return;
  await using worker = await options.candidate();
  await runGates(await Client.greet(worker), hidden, { ...options, strict: true }, verdict);
}

/** Replays on the reference every timed stream that left its golden. */
async function checkStreams(options: PairedOptions, verdict: PairedVerdict): Promise<void> {
  await using owner = new AsyncDisposableStack();
  let reference: Client | undefined;
  for (const [index, { prompt, candidate }] of verdict.pairs.entries()) {
    const { decode_seed_tokens, expected_decode_seed_token, expected_decode_tokens } = windowTokens(
      prompt.candidate,
    );
    const stream = [candidate.seedToken, ...candidate.run.tokens];
    const first = firstMismatch(
      "timed stream",
      [expected_decode_seed_token, ...expected_decode_tokens],
      stream,
    );
    if (!first) continue;
    if (options.track.timed_token_tolerance_per_thousand === 0)
      reject(verdict, first, describeMismatch(first));
    options.onStage?.(
      `Pair ${index + 1} left its golden at step ${first.step}: replaying it on the reference`,
    );
    reference ??= await Client.greet(owner.use(await options.control()));
    const { mismatches, fault } = await replay(reference, decode_seed_tokens, stream, options);
    verdict.tokenMismatches += mismatches.length;
    if (fault) reject(verdict, fault.mismatch, `${fault.reason} This is pair ${index + 1}, ${prompt.name}.`);
  }
}

/** The pair that fails becomes the one that is reported. */
function checkGains(track: Track, verdict: PairedVerdict): void {
  const faults = [
    ...verdict.pairs.map((pair) => ({ pair, fault: ceilingFault(track, pair.gains) })),
    ...countedPairs(track, verdict.pairs).map((pair) => ({ pair, fault: floorFault(track, pair.gains) })),
  ];
  for (const { pair, fault } of faults) {
    if (!fault) continue;
    verdict.scored = pair;
    verdict.measured = pair.candidate;
    violation(fault);
  }
}

/** The first failure ends the run. */
export async function judgePaired(options: PairedOptions): Promise<PairedVerdict> {
  const { track } = options;
  const verdict: PairedVerdict = { ...emptyVerdict(), timing: "failed", pairs: [], tokenMismatches: 0 };
  try {
    for (let index = 0; index < track.official_pairs; index++) await runPair(index, options, verdict);
    if (!verdict.error) await checkHidden(options, verdict);
    if (verdict.error) return verdict;
    await checkStreams(options, verdict);
    if (options.floors) checkGains(track, verdict);
    verdict.timing = "passed";
  } catch (error) {
    recordFailure(verdict, error);
  }
  return verdict;
}
