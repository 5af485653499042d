// What the streams of one pass draft. No choice here changes the text.

import { MAX_DECODE_ROWS } from "../../graph/tensor.ts";
import { RollingMinimum } from "../rolling-minimum.ts";
import { AdaptiveDepth, DEPTHS } from "./policies.ts";
import type { Drafts, Round } from "./round.ts";

export interface DraftLimits {
  readonly depth: "auto" | number;
  /** The drafter's greatest depth, or 0 without one. */
  readonly maxDepth: number;
  /** The most tokens that prompt lookup may guess, or 0 to do without. */
  readonly lookupDepth: number;
}

export interface Drafting {
  /** Tokens so far. */
  readonly length: number;
  /** Exactly `count` tokens that probably come next, or nothing. */
  guess(count: number): readonly number[] | undefined;
}

/** What has been measured for one number of streams, at one order of context length. */
interface Lane {
  readonly policy: AdaptiveDepth;
  /** Tokens a millisecond, in the rounds that lookup did not take. */
  rate: number;
  readonly lookupMs: RollingMinimum;
}

/** Passes cost about the same while all contexts together are shorter than this. */
const SHORT_CONTEXT = 8192;
/** The share of lookup's guesses that is hoped to stand, and how fast a worse finding fades when it is not tried. */
const HOPED = 0.75;
const FADING = 0.02;
const SMOOTHING = 0.2;

const deepestFor = (streams: number): number => Math.floor(MAX_DECODE_ROWS / streams) - 1;

/** All the windows of a pass have one width, which keeps the number of programs small. */
export class BatchDrafts {
  private readonly lanes = new Map<number, Lane>();
  private standing = HOPED;
  private lane: Lane | undefined;
  private guesses: readonly (readonly number[] | undefined)[] | undefined;

  constructor(private readonly limits: DraftLimits) {}

  /** The drafter's depths that may be chosen for this many streams, rising from 0. */
  depths(streams: number): number[] {
    const { depth, maxDepth } = this.limits;
    const most = Math.min(maxDepth, deepestFor(streams));
    if (depth !== "auto") return [...new Set([0, Math.min(depth, most)])];
    return streams === 1
      ? DEPTHS.filter((d) => d <= most)
      : [...new Set([0, 1, 3, 7].map((d) => Math.min(d, most)))];
  }

  lookupDepth(streams: number): number {
    return Math.min(this.limits.lookupDepth, deepestFor(streams));
  }

  /** `makeRoom` gives every stream room for that many drafts, if it can. */
  next(streams: readonly Drafting[], makeRoom: (depth: number) => boolean): Drafts[] {
    const lane = this.laneOf(streams);
    this.lane = lane;
    const width = this.lookupDepth(streams.length);
    this.guesses = width > 0 ? this.lookUp(streams, lane, width) : undefined;
    if (this.guesses && makeRoom(width))
      return this.guesses.map((guess) => guess ?? new Array(width).fill(0));
    this.guesses = undefined;

    const { depth, maxDepth } = this.limits;
    const most = Math.min(maxDepth, deepestFor(streams.length));
    const wanted = most === 0 ? 0 : depth === "auto" ? lane.policy.next(most) : Math.min(depth, most);
    return new Array(streams.length).fill(wanted > 0 && makeRoom(wanted) ? wanted : 0);
  }

  /** Whether that stream's drafts in the last round only filled its window. */
  wasFiller(stream: number): boolean {
    return this.guesses !== undefined && this.guesses[stream] === undefined;
  }

  learn(rounds: readonly Round[], milliseconds: number): void {
    const lane = this.lane as Lane;
    if (this.guesses) {
      lane.lookupMs.add(milliseconds);
      for (const [i, { accepted, drafts }] of rounds.entries())
        if (!this.wasFiller(i)) this.standing += SMOOTHING * (accepted / drafts.length - this.standing);
      return;
    }
    lane.policy.learnAll(rounds, milliseconds);
    const tokens = rounds.reduce((sum, { tokens }) => sum + tokens.length, 0);
    if (milliseconds > 0) lane.rate += SMOOTHING * (tokens / milliseconds - lane.rate);
  }

  /** The guesses, if a pass with them should give more tokens for its time than the usual one. */
  private lookUp(
    streams: readonly Drafting[],
    { rate, lookupMs }: Lane,
    width: number,
  ): BatchDrafts["guesses"] {
    const guesses = streams.map((stream) => stream.guess(width));
    const found = guesses.reduce((sum, guess) => sum + (guess ? 1 : 0), 0);
    if (found === 0) return undefined;
    if (lookupMs.count < 2) return 2 * found >= streams.length ? guesses : undefined;
    if (streams.length + found * width * this.standing > rate * (lookupMs.value as number)) return guesses;
    this.standing += FADING * (HOPED - this.standing);
    return undefined;
  }

  private laneOf(streams: readonly Drafting[]): Lane {
    const context = streams.reduce((sum, { length }) => sum + length, 0);
    const key = MAX_DECODE_ROWS * Math.floor(Math.log2(1 + context / SHORT_CONTEXT)) + streams.length;
    let lane = this.lanes.get(key);
    if (!lane) {
      const policy = new AdaptiveDepth(this.limits.maxDepth, this.depths(streams.length));
      lane = { policy, rate: 0, lookupMs: new RollingMinimum() };
      this.lanes.set(key, lane);
    }
    return lane;
  }
}
