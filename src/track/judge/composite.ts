// The arithmetic of a paired score.

import type { Track } from "../track.ts";
import type { Pace } from "./window.ts";

export const AXES = ["prefill", "decode"] as const;
export type Axis = (typeof AXES)[number];

/** How many times faster the candidate is than the control. */
export interface Gains extends Readonly<Record<Axis, number>> {
  readonly decodeWithSeed: number;
  readonly composite: number;
}

/** The seconds per token that the track ranks. */
export function rankedPace(track: Track, pace: Pace): Record<Axis, number> {
  return {
    prefill: pace.prefill,
    decode: track.decode_window_includes_seed ? pace.decodeWithSeed : pace.decode,
  };
}

export function gainsOf(track: Track, control: Pace, candidate: Pace): Gains {
  const [before, after] = [rankedPace(track, control), rankedPace(track, candidate)];
  const [prefill, decode] = AXES.map((axis) => before[axis] / after[axis]);
  const { prefill_gain_exponent, decode_gain_exponent } = track.scored_exponents;
  return {
    prefill,
    decode,
    decodeWithSeed: control.decodeWithSeed / candidate.decodeWithSeed,
    composite: prefill ** prefill_gain_exponent * decode ** decode_gain_exponent,
  };
}

/** The pair that is scored. It is always one that was measured, never a mean of two. */
export function lowerMedian<Pair extends { readonly gains: Gains }>(pairs: readonly Pair[]): Pair {
  return pairs.toSorted((a, b) => a.gains.composite - b.gains.composite)[(pairs.length - 1) >> 1];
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
