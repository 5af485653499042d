// What a forward gives back.

import type { OpTime } from "../graph/backend.ts";
import { GREEDY, SAMPLED } from "../graph/sampling.ts";
import { EngineError } from "../util/errors.ts";
import type { SampledToken } from "./request.ts";

const NOT_FINITE =
  "The model gave a logit that is not finite. Check the weights with `mlxfast verify-transform`.";

/** The result of work that is queued. It waits for the device, and must be called before any more is queued. */
export type Pending<T> = () => T;

/** One submit. The times are `performance.now`'s. */
export interface ProgramRun {
  readonly name: string;
  readonly began: number;
  readonly ended: number;
  /** Only with `onProfile`. */
  readonly ops?: readonly OpTime[];
}

/** What to bring back for each predicted row, beyond its token. */
export interface Readout {
  /** How many of the best tokens. The default is 1, or none for a sequence that has a sampler. */
  readonly topK?: number;
  /** The whole row of logits. */
  readonly logits?: boolean;
  /** Samples greedy rows with the sample op too, so that one program serves any mix of sequences. */
  readonly sampled?: boolean;
  /** Makes each row of a prefill "predict" the next token of this text, with log-probabilities. */
  readonly scored?: { readonly text: readonly number[]; readonly likeliest: number };
  /** Marks a row whose logits are not finite, where the whole forward would otherwise fail. */
  readonly marksFaults?: boolean;
  /** Runs each forward one launch at a time and reports how long its ops took. */
  readonly onProfile?: (times: OpTime[]) => void;
  /** Waits for each program, to time it. */
  readonly onProgram?: (run: ProgramRun) => void;
  /** Reports what the drafter's output head read and gave. */
  readonly onDraft?: (trace: { hidden: Float32Array; logits: Float32Array }[]) => void;
}

/** A token and its raw logit. */
export interface Candidate {
  readonly token: number;
  readonly logit: number;
}

/** The sampled token, or for a greedy sequence the argmax, the lowest id on a tie. */
export interface Prediction extends Candidate {
  readonly top: readonly Candidate[];
  /** For a sequence that wants log-probabilities. `logSum` is the log-sum-exp less the first of the `likeliest`. */
  readonly odds?: { readonly logSum: number; readonly likeliest: readonly Candidate[] };
  readonly logits?: Float32Array;
  /** The token that the row read, in a forward that made its own drafts. */
  readonly input?: number;
  /** Only with `marksFaults`. The rest of the prediction then means nothing. */
  readonly fault?: EngineError;
}

export function faultIn(predictions: readonly Prediction[]): EngineError | undefined {
  return predictions.find(({ fault }) => fault)?.fault;
}

/** What a row of a program's answer holds: the sample op's row, k (token, logit) pairs, and the input if drafted. */
export interface AnswerShape {
  readonly sampled: boolean;
  readonly k: number;
  readonly depth: number;
}

/** The rows that were read from a program. This is on the path of every token, so it allocates little. */
export class Answers {
  private readonly integers: Int32Array;

  constructor(
    private readonly floats: Float32Array,
    private readonly width: number,
  ) {
    this.integers = new Int32Array(floats.buffer, floats.byteOffset, floats.length);
  }

  /** `count` (token, logit) pairs of a row, from `column` on. */
  candidates(row: number, column: number, count: number): Candidate[] {
    const found: Candidate[] = [];
    for (let at = row * this.width + column; found.length < count; at += 2)
      found.push({ token: this.integers[at], logit: this.floats[at + 1] });
    return found;
  }

  prediction(
    row: number,
    { sampled, k, depth }: AnswerShape,
    record = GREEDY,
    logits?: Float32Array,
  ): Prediction {
    const { integers, floats } = this;
    const first = row * this.width;
    const topAt = sampled ? SAMPLED.width : 0;
    const logit = floats[first + SAMPLED.logit];
    const { likeliest } = record;
    // A forward that samples has no top-k op unless one is asked for, but a greedy row's choice is its best token.
    const top =
      k === 0 && record === GREEDY ? this.candidates(row, SAMPLED.token, 1) : this.candidates(row, topAt, k);
    const odds =
      likeliest > 0
        ? {
            logSum: floats[first + SAMPLED.logSum],
            likeliest: this.candidates(row, SAMPLED.likeliest, likeliest),
          }
        : undefined;
    // A NaN or an infinity is always chosen, and ranks first.
    const finite =
      Number.isFinite(logit) && top.every(isFiniteAt) && (!odds || isFiniteAt(odds.likeliest[0]));
    return {
      token: integers[first + SAMPLED.token],
      logit,
      top,
      odds,
      logits,
      input: depth > 0 ? integers[first + topAt + 2 * k] : undefined,
      fault: finite ? undefined : new EngineError("device_failure", NOT_FINITE),
    };
  }
}

function isFiniteAt({ logit }: Candidate): boolean {
  return Number.isFinite(logit);
}

/** The token with its log-probability, and `count` of the likeliest with theirs, if the prediction has `odds`. */
export function withLogprobs({ token, logit, odds }: Prediction, count = 0): SampledToken {
  if (!odds) return { token };
  const { logSum, likeliest } = odds;
  const logprobOf = (value: number): number => value - likeliest[0].logit - logSum;
  const top = likeliest
    .slice(0, count)
    .map((each) => ({ token: each.token, logprob: logprobOf(each.logit) }));
  return { token, logprob: logprobOf(logit), top };
}
