// What a forward gives back.

import type { OpTime } from "../graph/backend.ts";
import { EngineError } from "../util/errors.ts";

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
  /** How many of the best tokens. The default is 1. */
  readonly topK?: number;
  /** The whole row of logits. */
  readonly logits?: boolean;
  /** Samples greedy rows with the sample op too, so that one program serves any mix of sequences. */
  readonly sampled?: boolean;
  /** Marks a row whose logits are not finite, where the whole pass would otherwise fail. */
  readonly marksFaults?: boolean;
  /** Runs each pass one launch at a time and reports how long its ops took. */
  readonly onProfile?: (times: OpTime[]) => void;
  /** Waits for each program, to time it. */
  readonly onProgram?: (run: ProgramRun) => void;
  /** Reports what the drafter's output head read and gave. */
  readonly onDraft?: (trace: { hidden: Float32Array; logits: Float32Array }[]) => void;
}

export interface Prediction {
  /** The sampled token, or for a greedy sequence the argmax, the lowest id on a tie. */
  readonly token: number;
  /** Of the raw logits. */
  readonly top: readonly { readonly token: number; readonly logit: number }[];
  readonly logits?: Float32Array;
  /** The token that the row read, in a pass that made its own drafts. */
  readonly input?: number;
  /** Only with `marksFaults`. The rest of the prediction then means nothing. */
  readonly fault?: EngineError;
}

export function faultIn(predictions: readonly Prediction[]): EngineError | undefined {
  return predictions.find(({ fault }) => fault)?.fault;
}

/** What a row of a program's answer holds: k (token, logit) pairs, the sampled pair, and the input if drafted. */
export interface AnswerShape {
  readonly k: number;
  readonly sampled: boolean;
  readonly depth: number;
}

export function predictionOf(answer: Float32Array, { k, sampled, depth }: AnswerShape): Prediction {
  const ids = new Int32Array(answer.buffer, answer.byteOffset);
  const top = Array.from({ length: k }, (_, rank) => ({ token: ids[2 * rank], logit: answer[2 * rank + 1] }));
  return {
    token: ids[sampled ? 2 * k : 0],
    top,
    input: depth > 0 ? ids[2 * k + (sampled ? 2 : 0)] : undefined,
    fault: top.every(({ logit }) => Number.isFinite(logit))
      ? undefined
      : new EngineError("device_failure", NOT_FINITE),
  };
}
