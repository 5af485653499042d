// Chooses each step's drafts: the drafter's, prompt lookup's, the one continued by the other, or none. No choice
// here changes the text.

import type { Backend } from "../../graph/backend.ts";
import { MAX_DECODE_ROWS, MAX_VERIFY_ROWS } from "../../graph/tensor.ts";
import type { Guess } from "../../model/drafters/lookup.ts";
import { type Acceptance, AdaptiveDepth, DEPTHS, type DraftCount } from "./adaptive-depth.ts";
import { ROW_COST, StepCosts, type StepKind } from "./step-costs.ts";

/** The drafter makes `depth` drafts, and the host revises them to at most `most` before they are verified. */
export interface Continued {
  readonly depth: number;
  readonly most: number;
  revise(drafts: readonly number[]): readonly number[];
}

/** Guesses at a sequence's next tokens, or how many the engine's drafter is to make. Plain decoding is 0. */
export type Drafts = readonly number[] | number | Continued;

export function widthOf(drafts: Drafts): number {
  return typeof drafts === "number" ? drafts : "revise" in drafts ? drafts.most : drafts.length;
}

export interface ProposerOptions {
  readonly depth: "auto" | number;
  /** The drafter's greatest depth, or 0 without one. */
  readonly maxDepth: number;
  /** The most tokens that prompt lookup guesses. The default is 0, which does without it. */
  readonly lookupDepth?: number;
  /** The back end's name, which says what rows cost until steps are timed. The default is a GPU. */
  readonly backend?: Backend["name"];
  /** Ignores the clock, so that one text always takes the same steps. */
  readonly repeatable?: boolean;
}

/** A sequence, as its `PromptLookup` sees it. */
export interface Proposable {
  readonly length: number;
  readonly mayCopy: boolean;
  guess(count: number, drafts?: readonly number[]): Guess;
}

/** One sequence's drafts in one step, by their source. Padding is neither's. */
export interface Attribution {
  readonly drafter: DraftCount;
  readonly lookup: DraftCount;
}

/** What has been measured for one batch size, at one order of context length. */
interface Measurements {
  readonly depth: AdaptiveDepth;
  readonly costs: StepCosts;
  /** Tokens for the cost of a plain step, lately. */
  rate: number;
}

/** The step that is under way. */
interface Step {
  readonly measured: Measurements;
  /** The drafter's, or 0 if it does not run. */
  readonly depth: number;
  /** For each sequence, how many of its last drafts are lookup's. Undefined if lookup has no part in the step. */
  lookedUp?: readonly number[];
  /** Whether the host reads the drafts before they are verified. */
  revised?: boolean;
  /** Whether the next step's drafts are queued behind it. */
  ahead?: boolean;
}

/** Steps cost about the same while all contexts together are shorter than this. */
const SHORT_CONTEXT = 8192;
const SMOOTHING = 0.1;
/** Lookup overrules a drafter only where it is surer than the drafter usually is, and than this. */
const OVERRULES = 0.65;
/** Chances are estimates, so a step that would only break even is not taken. */
const MARGIN = 0.05;
/**
 * A draft that is queued ahead hides the host's time, a few hundredths of a step, but commits the next step to the
 * drafter. So it waits until neither lookup nor another depth has been the better choice for this many steps.
 */
const STEADY_STEPS = 12;
const PLAIN: StepKind = { width: 0, depth: 0 };

const deepestFor = (batchSize: number): number => Math.max(0, Math.floor(MAX_VERIFY_ROWS / batchSize) - 1);

/** The tokens that a step should emit: the drafts up to the first wrong one, and then the model's own. */
function expectedTokens(chances: readonly number[], width: number): number {
  return chances.slice(0, width).reduceRight((after, chance) => 1 + chance * after, 1);
}

/** All the sequences of a batch get the same number of drafts, which keeps the number of programs small. */
export class Proposer {
  private readonly measurements = new Map<number, Measurements>();
  private step!: Step;
  /** The last steps in which the drafter ran for a lone sequence, all at one depth. */
  private streak = { depth: 0, steps: 0 };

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

  /** How many drafts the host may give each sequence of a batch of this size, rising. */
  widths(batchSize: number): number[] {
    const most = Math.min(this.options.lookupDepth ?? 0, deepestFor(batchSize));
    const widths = batchSize === 1 ? [...DEPTHS, ...this.depths(1), most] : [3, most];
    return [...new Set(widths)].filter((width) => width > 0 && width <= most).sort((a, b) => a - b);
  }

  /** `fit` says how many of `depth` drafts every sequence has room for. */
  propose(batch: readonly Proposable[], fit: (depth: number) => number): Drafts[] {
    const measured = this.measurementsOf(batch);
    const { depth: given, maxDepth } = this.options;
    const most = Math.min(maxDepth, deepestFor(batch.length));
    const wanted = most === 0 ? 0 : given === "auto" ? measured.depth.next(most) : Math.min(given, most);
    const depth = wanted > 0 ? fit(wanted) : 0;
    const widths = this.widths(batch.length).filter((width) => fit(width) === width);
    const longest = widths.at(-1) ?? 0;
    const queued = batch.length === 1 && this.step?.ahead && this.step.depth === depth;
    this.step = { measured, depth };
    if (longest === 0) return new Array(batch.length).fill(depth);

    const guesses = batch.map((sequence) => sequence.guess(longest));
    const looked = widths.map((width) => ({ width, depth: 0, chances: guesses.map((g) => g.chances) }));
    const drafted = new Array(batch.length).fill(new Array(depth).fill(measured.depth.chance));
    const usual = { width: depth, depth, chances: drafted };
    const best = guesses.some(({ tokens }) => tokens.length > 0) ? this.best([usual, ...looked]) : usual;
    if (best !== usual) this.streak.depth = 0;
    // Drafts that are already made are not thrown away. Lookup may still continue them.
    if (best !== usual && !queued) {
      const lookedUp = guesses.map(({ tokens }) => Math.min(tokens.length, best.width));
      this.step = { measured, depth: 0, lookedUp };
      return guesses.map(({ tokens }) => Array.from({ length: best.width }, (_, i) => tokens[i] ?? 0));
    }
    // Revising costs a second wait for the device, so it is kept for text that is likely to be copied.
    this.step.revised = batch.length === 1 && (batch[0].mayCopy || best !== usual) && widths.includes(depth);
    if (this.step.revised)
      return [{ depth, most: longest, revise: (drafts) => this.continued(batch[0], drafts, widths) }];
    return new Array(batch.length).fill(depth);
  }

  /** Whether to queue the next step's drafts behind the last proposal. `fits` says if so many drafts have room. */
  draftsAhead(fits: (drafts: number) => boolean): boolean {
    const { depth, steps } = this.streak;
    const { step, options } = this;
    const steady = steps >= STEADY_STEPS && depth === step.depth && !step.revised;
    step.ahead = options.backend !== "cpu" && steady && fits(2 * depth + 1);
    return step.ahead;
  }

  /** Hears how the last proposal went for each sequence, and how long its step took. */
  learn(results: readonly Acceptance[], milliseconds: number): Attribution[] {
    const { measured, depth, lookedUp } = this.step;
    const sources = results.map(({ drafts, accepted }, i): Attribution => {
      const looked = lookedUp?.[i] ?? 0;
      const proposed = depth > 0 ? drafts.length - looked : 0;
      const drafter = { proposed, accepted: Math.min(accepted, proposed) };
      return {
        drafter,
        lookup: { proposed: looked, accepted: Math.min(accepted - drafter.accepted, looked) },
      };
    });
    const goesOn = results.length === 1 && depth > 0 && depth === this.streak.depth;
    this.streak = { depth, steps: goesOn ? this.streak.steps + 1 : 0 };
    const kind = { width: results[0].drafts.length, depth };
    if (!this.options.repeatable && milliseconds > 0) measured.costs.add(kind, milliseconds);
    if (depth > 0 || !lookedUp) measured.depth.learn(sources.map(({ drafter }) => drafter));
    const tokens = results.reduce((sum, { accepted }) => sum + accepted + 1, 0);
    measured.rate += SMOOTHING * (tokens / this.costOf(kind) - measured.rate);
    return sources;
  }

  /** The drafter's tokens until they have followed some passage for a while, and from there on that passage. */
  private continued(sequence: Proposable, drafts: readonly number[], widths: number[]): readonly number[] {
    const { chance } = this.step.measured.depth;
    const most = widths[widths.length - 1];
    for (let kept = 1; kept <= Math.min(drafts.length, most - 1); kept++) {
      const head = drafts.slice(0, kept);
      const next = sequence.guess(1, head);
      if (!(next.chances[0] > Math.max(chance, OVERRULES)) || next.tokens[0] === drafts[kept]) continue;
      const guess = sequence.guess(most - kept, head);
      const chances = [[...head.map(() => chance), ...guess.chances]];
      const { width } = this.best(
        widths
          .filter((width) => width >= drafts.length)
          .map((width) => ({ width, depth: drafts.length, chances })),
      );
      this.step.lookedUp = [width - kept];
      return [...head, ...guess.tokens].slice(0, width);
    }
    return drafts;
  }

  /**
   * The step that gains most over what its time would give at the going rate: the recent one, or the first
   * candidate's if that is higher. So a row is added while its draft's chance is worth the row's cost.
   */
  private best<Candidate extends StepKind & { chances: readonly (readonly number[])[] }>(
    candidates: readonly Candidate[],
  ): Candidate {
    const outcomes = candidates.map((candidate) => ({
      tokens: candidate.chances.reduce((sum, chances) => sum + expectedTokens(chances, candidate.width), 0),
      cost: this.costOf(candidate),
    }));
    const rate = Math.max(this.step.measured.rate, outcomes[0].tokens / outcomes[0].cost);
    const gains = outcomes.map(({ tokens, cost }, i) => tokens - rate * cost * (i > 0 ? 1 + MARGIN : 1));
    return candidates[gains.indexOf(Math.max(...gains))];
  }

  private costOf(kind: StepKind): number {
    const { costs } = this.step.measured;
    return costs.of(kind) / costs.of(PLAIN);
  }

  private measurementsOf(batch: readonly Proposable[]): Measurements {
    const context = batch.reduce((sum, { length }) => sum + length, 0);
    const key = MAX_DECODE_ROWS * Math.floor(Math.log2(1 + context / SHORT_CONTEXT)) + batch.length;
    return this.measurements.getOrInsertComputed(key, () => {
      const costs = new StepCosts(batch.length, this.options.backend === "cpu" ? ROW_COST.cpu : ROW_COST.gpu);
      return { depth: new AdaptiveDepth(this.depths(batch.length), costs), costs, rate: 0 };
    });
  }
}

/** The drafter always makes `depth` drafts, and lookup at most as many, whatever the clock says. */
export function fixedDepth(depth: number, backend?: Backend["name"]): Proposer {
  return new Proposer({ depth, maxDepth: depth, lookupDepth: depth, backend, repeatable: true });
}
