// What each round of a stream drafts. No choice here changes the text.

import { PromptLookup } from "../../model/drafters/lookup.ts";
import { RollingMinimum } from "../rolling-minimum.ts";
import type { Drafts, Round } from "./round.ts";

export interface DraftPolicy {
  /** At most `most` drafts. */
  next(most: number): Drafts;
  /** Hears how the round that `next` asked for went, and how long it took. */
  learn(round: Round, milliseconds: number): void;
}

export function fixedDepth(depth: number): DraftPolicy {
  return { next: (most) => Math.min(depth, most), learn: () => {} };
}

export const NO_DRAFTS = fixedDepth(0);

/**
 * Prompt lookup takes a round whenever it has all `depth` guesses; `otherwise` takes the rest. `text` is
 * all that came before, the anchor included.
 */
export function withLookup(text: readonly number[], depth: number, otherwise: DraftPolicy): DraftPolicy {
  const lookup = new PromptLookup();
  lookup.append(text);
  let lookedUp = false;
  return {
    next: (most) => {
      const guesses = most >= depth ? lookup.guess(depth) : [];
      lookedUp = depth > 0 && guesses.length === depth;
      return lookedUp ? guesses : otherwise.next(most);
    },
    learn: (round, milliseconds) => {
      lookup.append(round.tokens);
      if (!lookedUp) otherwise.learn(round, milliseconds);
    },
  };
}

/** Each is a program to record, so not every depth is tried. 7 and 15 fill 8 and 16 rows. */
export const DEPTHS = [0, 1, 2, 3, 5, 7, 11, 15];
/** What a round's evidence is worth one drafted round later. */
const MEMORY = 0.95;
/** Plain rounds before the drafter is tried again. The wait doubles while it keeps losing. */
const FIRST_WAIT = 8;
const LONGEST_WAIT = 256;

/**
 * The depth that gives the most tokens a second, from measured acceptance and round times, down to zero. Each
 * draft is taken to stand with the same chance, given that those before it did.
 */
export class AdaptiveDepth implements DraftPolicy {
  private readonly depths: number[];
  private readonly times = new Map<number, RollingMinimum>();
  private stood = 1;
  private judged = 2;
  private wait = FIRST_WAIT;
  private plainRounds = 0;

  constructor(maxDepth: number, depths = DEPTHS) {
    this.depths = depths.filter((depth) => depth <= maxDepth);
  }

  next(most: number): number {
    const depths = this.depths.filter((depth) => depth <= most);
    if (this.costOf(0) === undefined) return 0;
    const chance = this.stood / this.judged;
    let [best, bestRate, cost] = [0, 0, 0];
    for (const depth of depths) {
      // An untimed depth is hoped to cost no more than the one below it, and is the deepest that is tried.
      const measured = this.costOf(depth);
      cost = measured ?? cost;
      const rate = Array.from({ length: depth + 1 }, (_, i) => chance ** i).reduce((a, b) => a + b) / cost;
      if (rate > bestRate * 1.02) [best, bestRate] = [depth, rate];
      if (measured === undefined) break;
    }
    if (best > 0) this.wait = FIRST_WAIT;
    if (best > 0 || this.plainRounds < this.wait || depths.length < 2) return best;
    this.wait = Math.min(2 * this.wait, LONGEST_WAIT);
    return depths[1];
  }

  learn(round: Round, milliseconds: number): void {
    this.learnAll([round], milliseconds);
  }

  /** For a pass that several streams shared, at one depth. */
  learnAll(rounds: readonly Round[], milliseconds: number): void {
    const [{ drafts }] = rounds;
    const times = this.times.get(drafts.length) ?? new RollingMinimum();
    times.add(milliseconds);
    this.times.set(drafts.length, times);
    if (drafts.length === 0) {
      this.plainRounds++;
      return;
    }
    const memory = MEMORY ** (1 + this.plainRounds / 4);
    this.stood *= memory;
    this.judged *= memory;
    for (const { accepted } of rounds) {
      this.stood += accepted;
      this.judged += Math.min(accepted + 1, drafts.length);
    }
    this.plainRounds = 0;
  }

  private costOf(depth: number): number | undefined {
    const times = this.times.get(depth);
    return times && times.count >= 2 ? times.value : undefined;
  }
}
