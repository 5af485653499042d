import type { Feed } from "./feed.ts";
import type { DeviceBuffer, Region, Tensor } from "./tensor.ts";

/**
 * How one row's token is drawn.
 *
 * - `slot`: the row of `counts` for the penalties, or -1 for none.
 * - `firstDraft`, `drafts`: the entries of `tokens` that count as generated, besides those in `counts`.
 * - `since`: 0, or the penalties have a window. `counts` then holds the place, from 1, where each token last stood, and
 *   a token counts as generated once if that is at least `since`.
 * - `key0`, `key1`: what the row's noise is made from.
 * - `topK`: 0 keeps every token.
 * - `biasRow`: the row of `biases` to add to the logits, or -1 for none.
 * - `likeliest`: how many of the likeliest tokens to report, up to MAX_LOGPROBS and the row's width.
 */
export const SAMPLE_INTEGERS = [
  "slot",
  "firstDraft",
  "drafts",
  "since",
  "key0",
  "key1",
  "topK",
  "biasRow",
  "likeliest",
] as const;
export const SAMPLE_FLOATS = ["temperature", "topP", "minP", "presence", "frequency", "repetition"] as const;
export const SAMPLE_WORDS = SAMPLE_INTEGERS.length + SAMPLE_FLOATS.length;

/** The most of the likeliest tokens that OpenAI's and Ollama's APIs give for a position. */
export const MAX_LOGPROBS = 20;
/** Where things are in a row of the sample op's result. */
export const SAMPLED = { token: 0, logit: 1, logSum: 2, likeliest: 3, width: 3 + 2 * MAX_LOGPROBS } as const;

export type SampleRecord = Record<(typeof SAMPLE_INTEGERS | typeof SAMPLE_FLOATS)[number], number>;

export const GREEDY: SampleRecord = {
  ...{ slot: -1, firstDraft: 0, drafts: 0, since: 0, key0: 0, key1: 0, topK: 0, biasRow: -1, likeliest: 0 },
  ...{ temperature: 0, topP: 1, minP: 0, presence: 0, frequency: 0, repetition: 1 },
};

export interface SampleInputs {
  /** [rows] records: SAMPLE_INTEGERS, then SAMPLE_FLOATS. */
  readonly records: Region;
  /** i32. */
  readonly tokens: Region;
  /** i32 [slot, vocab]: twice the times a token was generated, plus 1 if the prompt has it. But see `since`. */
  readonly counts: DeviceBuffer;
}

/**
 * Draws a token from each row of logits. reference/sample.ts gives the steps: bias, mask, penalties, temperature,
 * top-k, top-p, min-p, then the best score under Gumbel noise. Ties at a filter's edge are all kept. The result
 * depends on the row and its record alone, to the bit. A NaN wins, as in topK, unless it is masked.
 */
export interface SampleOp extends SampleInputs {
  readonly kind: "sample";
  readonly logits: Tensor;
  /** F32 [biasRow, vocab]. */
  readonly biases: DeviceBuffer;
  /** [rows, maskWords(vocab)]. A token whose bit is clear scores minus infinity. */
  readonly masks?: Tensor;
  /**
   * [rows, SAMPLED.width]: the token as i32, and its logit. Only if the record asks for the `likeliest` tokens,
   * these follow as topK gives them, after the log-sum-exp of the logits less the largest. Taking that off keeps
   * the digits of a log-probability near 0. All are of the logits as they came in.
   */
  readonly out: Tensor;
}

/** Token t has bit t % 32 of word t / 32. */
export function maskWords(vocab: number): number {
  return Math.ceil(vocab / 32);
}

export function maskAllows(mask: Int32Array, token: number): boolean {
  return ((mask[token >>> 5] >>> token) & 1) === 1;
}

export function encodeSampleRecords(records: readonly SampleRecord[]): Int32Array {
  const integers = new Int32Array(records.length * SAMPLE_WORDS);
  const floats = new Float32Array(integers.buffer);
  let at = 0;
  for (const record of records) {
    for (const field of SAMPLE_INTEGERS) integers[at++] = record[field];
    for (const field of SAMPLE_FLOATS) floats[at++] = record[field];
  }
  return integers;
}

/** Asks a feed for the record of each of `rows` rows. One that is left out is greedy. */
export function recordPerRow<Input>(
  feed: Feed<Input>,
  rows: number,
  record: (input: Input, row: number) => SampleRecord | undefined,
): Region {
  return feed.integers(rows * SAMPLE_WORDS, (input) =>
    encodeSampleRecords(Array.from({ length: rows }, (_, row) => record(input, row) ?? GREEDY)),
  );
}

/** MurmurHash3's 32-bit finaliser, a bijection. */
export function mix(word: number): number {
  let x = Math.imul(word ^ (word >>> 16), 0x85ebca6b);
  x = Math.imul(x ^ (x >>> 13), 0xc2b2ae35);
  return (x ^ (x >>> 16)) >>> 0;
}
