// The arithmetic of a paired score.

import type { Track } from "../track.ts";
import type { Measured, TokenTimes } from "./window.ts";

export const AXES = ["prefill", "decode"] as const;
export type Axis = (typeof AXES)[number];

/** How many times faster the candidate is than the control. */
export interface Gains extends Readonly<Record<Axis, number>> {
  readonly decodeWithSeed: number;
  readonly composite: number;
}

/** The seconds per token that the track ranks. */
export function rankedTimes(track: Track, times: TokenTimes): Record<Axis, number> {
  return {
    prefill: times.prefill,
    decode: track.decode_window_includes_seed ? times.decodeWithSeed : times.decode,
  };
}

export function gainsOf(track: Track, control: TokenTimes, candidate: TokenTimes): Gains {
  const [before, after] = [rankedTimes(track, control), rankedTimes(track, candidate)];
  const [prefill, decode] = AXES.map((axis) => before[axis] / after[axis]);
  const { prefill_gain_exponent, decode_gain_exponent } = track.scored_exponents;
  return {
    prefill,
    decode,
    decodeWithSeed: control.decodeWithSeed / candidate.decodeWithSeed,
    composite: prefill ** prefill_gain_exponent * decode ** decode_gain_exponent,
  };
}

/** The pair whose figures are reported. It is always one that was measured, never a mean of two. */
export function lowerMedian<Pair extends { readonly gains: Gains }>(pairs: readonly Pair[]): Pair {
  return pairs.toSorted((a, b) => a.gains.composite - b.gains.composite)[(pairs.length - 1) >> 1];
}

/** The pairs that the score is made of, and that must clear the floors. */
export function countedPairs<Pair extends { readonly gains: Gains }>(
  track: Track,
  pairs: readonly Pair[],
): readonly Pair[] {
  return track.official_pair_combine === "mean" ? pairs : [lowerMedian(pairs)];
}

export function compositeOf(track: Track, pairs: readonly { readonly gains: Gains }[]): number {
  const counted = countedPairs(track, pairs);
  return counted.reduce((sum, { gains }) => sum + gains.composite, 0) / counted.length;
}

/** No pair may pass a ceiling, whether it counts or not. */
export function ceilingFault(track: Track, gains: Gains): string | undefined {
  const axis = AXES.find(
    (axis) => gains[axis] > (track[`${axis}_speedup_ceiling`] ?? Number.POSITIVE_INFINITY),
  );
  return (
    axis &&
    `SPEEDUP-ABOVE-CEILING: the ${axis} gain is ${gains[axis].toFixed(3)}, over ${track[`${axis}_speedup_ceiling`]}.`
  );
}

/** Catches a leg that does its decoding early, while it prefills the seed. Both prompts have the same length. */
export function seedFault(track: Track, { seedSeconds, prefillSeconds }: Measured): string | undefined {
  const [ratio, most] = [seedSeconds / prefillSeconds, track.seed_window_max_ratio];
  if (most === undefined || ratio <= most) return undefined;
  return `SEED-WINDOW-ABOVE-LIMIT: the seed took ${ratio.toFixed(2)} times as long as the prefill, and the limit is ${most}.`;
}

export function clearsFloor(track: Track, gains: Gains, axis: Axis): boolean {
  return gains[axis] >= track[`${axis}_speedup_floor`];
}

export function floorFault(track: Track, gains: Gains): string | undefined {
  const axis = AXES.find((axis) => !clearsFloor(track, gains, axis));
  return (
    axis &&
    `The ${axis} gain is ${gains[axis].toFixed(3)}, under the floor of ${track[`${axis}_speedup_floor`]}.`
  );
}
