import type { StepCosts } from "./step-costs.ts";

/** How one sequence's drafts fared in one step. */
export interface Acceptance {
  readonly drafts: readonly number[];
  readonly accepted: number;
}

export interface DraftCount {
  readonly proposed: number;
  readonly accepted: number;
}

/** Each is a program to record, so not every depth is tried. 7 and 15 fill 8 and 16 rows. */
export const DEPTHS = [0, 1, 2, 3, 5, 7, 11, 15];
/** What a step's evidence is worth one drafted step later. */
const MEMORY = 0.95;
/** Plain steps before the drafter is tried again. The wait doubles while it keeps losing. */
const FIRST_WAIT = 8;
const LONGEST_WAIT = 256;

/**
 * The depth that gives the most tokens a second, from measured acceptance and step times, down to zero. Each
 * draft is taken to be accepted with the same chance, given that those before it were.
 */
export class AdaptiveDepth {
  /** It starts at about what is published for these drafters. */
  private accepted = 2.1;
  private verified = 3;
  private wait = FIRST_WAIT;
  private plainSteps = 0;
  private retrying = false;

  constructor(
    private readonly depths: readonly number[],
    private readonly costs: StepCosts,
  ) {}

  get chance(): number {
    return this.accepted / this.verified;
  }

  next(most: number): number {
    const depths = this.depths.filter((depth) => depth <= most);
    if (this.costOf(0) === undefined) return 0;
    const { chance } = this;
    let [best, bestRate, cost] = [0, 0, 0];
    for (const depth of depths) {
      // An untimed depth is assumed to cost no more than the one below it, and is the deepest that is tried.
      const measured = this.costOf(depth);
      cost = measured ?? cost;
      const rate = Array.from({ length: depth + 1 }, (_, i) => chance ** i).reduce((a, b) => a + b) / cost;
      if (rate > bestRate * 1.02) [best, bestRate] = [depth, rate];
      if (measured === undefined) break;
    }
    if (best > 0) this.wait = FIRST_WAIT;
    this.retrying = best === 0 && this.plainSteps >= this.wait && depths.length > 1;
    return this.retrying ? depths[1] : best;
  }

  /** Hears how the drafter did for each sequence of a step. */
  learn(counts: readonly DraftCount[]): void {
    if (counts[0].proposed === 0) {
      this.plainSteps++;
      return;
    }
    if (this.retrying) this.wait = Math.min(2 * this.wait, LONGEST_WAIT);
    const memory = MEMORY ** (1 + this.plainSteps / 4);
    this.accepted *= memory;
    this.verified *= memory;
    for (const { proposed, accepted } of counts) {
      this.accepted += accepted;
      this.verified += Math.min(accepted + 1, proposed);
    }
    this.plainSteps = 0;
  }

  private costOf(depth: number): number | undefined {
    return this.costs.measured({ width: depth, depth });
  }
}
