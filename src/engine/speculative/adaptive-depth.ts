import { RollingMinimum } from "../rolling-minimum.ts";

/** How one sequence's drafts fared in one step. */
export interface Acceptance {
  readonly drafts: readonly number[];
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
  private readonly depths: number[];
  private readonly times = new Map<number, RollingMinimum>();
  private accepted = 1;
  private verified = 2;
  private wait = FIRST_WAIT;
  private plainSteps = 0;

  constructor(maxDepth: number, depths = DEPTHS) {
    this.depths = depths.filter((depth) => depth <= maxDepth);
  }

  next(most: number): number {
    const depths = this.depths.filter((depth) => depth <= most);
    if (this.costOf(0) === undefined) return 0;
    const chance = this.accepted / this.verified;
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
    if (best > 0 || this.plainSteps < this.wait || depths.length < 2) return best;
    this.wait = Math.min(2 * this.wait, LONGEST_WAIT);
    return depths[1];
  }

  /** Hears how a step went for each of its sequences, and how long it took. */
  learn(results: readonly Acceptance[], milliseconds: number): void {
    const [{ drafts }] = results;
    const times = this.times.get(drafts.length) ?? new RollingMinimum();
    times.add(milliseconds);
    this.times.set(drafts.length, times);
    if (drafts.length === 0) {
      this.plainSteps++;
      return;
    }
    const memory = MEMORY ** (1 + this.plainSteps / 4);
    this.accepted *= memory;
    this.verified *= memory;
    for (const { accepted } of results) {
      this.accepted += accepted;
      this.verified += Math.min(accepted + 1, drafts.length);
    }
    this.plainSteps = 0;
  }

  private costOf(depth: number): number | undefined {
    const times = this.times.get(depth);
    return times && times.count >= 2 ? times.value : undefined;
  }
}
