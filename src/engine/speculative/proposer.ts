// Chooses each step's drafts: the drafter's, prompt lookup's, or none. No choice here changes the text.

import { MAX_DECODE_ROWS } from "../../graph/tensor.ts";
import { RollingMinimum } from "../rolling-minimum.ts";
import { type Acceptance, AdaptiveDepth, DEPTHS } from "./adaptive-depth.ts";

/** Guesses at a sequence's next tokens, or how many the engine's drafter is to make. Plain decoding is 0. */
export type Drafts = readonly number[] | number;

export interface ProposerOptions {
  readonly depth: "auto" | number;
  /** The drafter's greatest depth, or 0 without one. */
  readonly maxDepth: number;
  /** How many tokens prompt lookup guesses. The default is 0, which does without it. */
  readonly lookupDepth?: number;
  /** Lookup takes every step for which it has guesses, and not only those in which it has been faster. */
  readonly alwaysLookUp?: boolean;
}

export interface Proposable {
  /** Tokens so far. */
  readonly length: number;
  /** Up to `count` tokens that prompt lookup expects next. */
  guess(count: number): readonly number[];
}

/** What has been measured for one batch size, at one order of context length. */
interface Measurements {
  readonly depth: AdaptiveDepth;
  /** Tokens a millisecond, in the steps that lookup did not take. */
  rate: number;
  readonly lookupMs: RollingMinimum;
}

/** Steps cost about the same while all contexts together are shorter than this. */
const SHORT_CONTEXT = 8192;
/** Lookup's acceptance rate starts at this, and drifts back to it while lookup is not tried. */
const LOOKUP_PRIOR = 0.75;
const DRIFT = 0.02;
const SMOOTHING = 0.2;

const deepestFor = (batchSize: number): number => Math.floor(MAX_DECODE_ROWS / batchSize) - 1;

/** All the sequences of a batch get the same number of drafts, which keeps the number of programs small. */
export class Proposer {
  private readonly measurements = new Map<number, Measurements>();
  private lookupAcceptance = LOOKUP_PRIOR;
  /** What `propose` last chose by. A sequence for which lookup had no guess has none here. */
  private last!: { measured: Measurements; guesses?: readonly (readonly number[] | undefined)[] };

  constructor(private readonly options: ProposerOptions) {}

  /** The drafter's depths that may be chosen for a batch of this size, rising from 0. */
  depths(batchSize: number): number[] {
    const { depth, maxDepth } = this.options;
    const most = Math.min(maxDepth, deepestFor(batchSize));
    if (depth !== "auto") return [...new Set([0, Math.min(depth, most)])];
    return batchSize === 1
      ? DEPTHS.filter((d) => d <= most)
      : [...new Set([0, 1, 3, 7].map((d) => Math.min(d, most)))];
  }

  lookupDepth(batchSize: number): number {
    return Math.min(this.options.lookupDepth ?? 0, deepestFor(batchSize));
  }

  /** `fit` says how many of `depth` drafts every sequence has room for. */
  propose(batch: readonly Proposable[], fit: (depth: number) => number): Drafts[] {
    const measured = this.measurementsOf(batch);
    const width = this.lookupDepth(batch.length);
    const guesses = width > 0 ? this.lookUp(batch, measured, width) : undefined;
    if (guesses && fit(width) === width) {
      this.last = { measured, guesses };
      return guesses.map((guess) => guess ?? new Array(width).fill(0));
    }
    this.last = { measured };
    const { depth, maxDepth } = this.options;
    const most = Math.min(maxDepth, deepestFor(batch.length));
    const wanted = most === 0 ? 0 : depth === "auto" ? measured.depth.next(most) : Math.min(depth, most);
    return new Array(batch.length).fill(wanted > 0 ? fit(wanted) : 0);
  }

  /** Whether the last drafts of the batch's `index`th sequence were only padding. */
  wasPadding(index: number): boolean {
    const { guesses } = this.last;
    return guesses !== undefined && guesses[index] === undefined;
  }

  /** Hears how the last proposal went for each sequence, and how long its step took. */
  learn(results: readonly Acceptance[], milliseconds: number): void {
    const { measured, guesses } = this.last;
    if (guesses) {
      measured.lookupMs.add(milliseconds);
      for (const [i, { accepted, drafts }] of results.entries())
        if (guesses[i])
          this.lookupAcceptance += SMOOTHING * (accepted / drafts.length - this.lookupAcceptance);
      return;
    }
    measured.depth.learn(results, milliseconds);
    const tokens = results.reduce((sum, { accepted }) => sum + accepted + 1, 0);
    if (milliseconds > 0) measured.rate += SMOOTHING * (tokens / milliseconds - measured.rate);
  }

  /** The whole guesses, if a step with them should give more tokens for its time than the usual one. */
  private lookUp(batch: readonly Proposable[], { rate, lookupMs }: Measurements, width: number) {
    const guesses = batch
      .map((each) => each.guess(width))
      .map((guess) => (guess.length === width ? guess : undefined));
    const found = guesses.filter(Boolean).length;
    if (found === 0) return undefined;
    if (this.options.alwaysLookUp || lookupMs.count < 2)
      return 2 * found >= batch.length ? guesses : undefined;
    if (batch.length + found * width * this.lookupAcceptance > rate * (lookupMs.value as number))
      return guesses;
    this.lookupAcceptance += DRIFT * (LOOKUP_PRIOR - this.lookupAcceptance);
    return undefined;
  }

  private measurementsOf(batch: readonly Proposable[]): Measurements {
    const context = batch.reduce((sum, { length }) => sum + length, 0);
    const key = MAX_DECODE_ROWS * Math.floor(Math.log2(1 + context / SHORT_CONTEXT)) + batch.length;
    return this.measurements.getOrInsertComputed(key, () => ({
      depth: new AdaptiveDepth(this.options.maxDepth, this.depths(batch.length)),
      rate: 0,
      lookupMs: new RollingMinimum(),
    }));
  }
}

/** Proposes `depth` drafts in every step, whatever the clock says: lookup's if it has that many. */
export function fixedDepth(depth: number): Proposer {
  return new Proposer({ depth, maxDepth: depth, lookupDepth: depth, alwaysLookUp: true });
}
