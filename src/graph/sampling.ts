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
 */
export const SAMPLE_INTEGERS = ["slot", "firstDraft", "drafts", "since", "key0", "key1", "topK"] as const;
export const SAMPLE_FLOATS = ["temperature", "topP", "minP", "presence", "frequency", "repetition"] as const;
export const SAMPLE_WORDS = SAMPLE_INTEGERS.length + SAMPLE_FLOATS.length;

export type SampleRecord = Record<(typeof SAMPLE_INTEGERS | typeof SAMPLE_FLOATS)[number], number>;

/**
 * Draws a token from each row of logits. reference/sample.ts gives the steps: penalties, temperature, top-k,
 * top-p, min-p, then the best score under Gumbel noise. Ties at a filter's edge are all kept. The result
 * depends on the row and its record alone, to the bit. A NaN wins, as in topK.
 */
export interface SampleOp {
  readonly kind: "sample";
  readonly logits: Tensor;
  /** [rows] records: SAMPLE_INTEGERS, then SAMPLE_FLOATS. */
  readonly records: Region;
  /** i32. */
  readonly tokens: Region;
  /** i32 [slot, vocab]: twice the times a token was generated, plus 1 if the prompt has it. But see `since`. */
  readonly counts: DeviceBuffer;
  /** [rows, 2]: the token as i32, and its logit as it came in. */
  readonly out: Tensor;
}

export function encodeSampleRecords(records: readonly SampleRecord[]): Int32Array {
  const integers = new Int32Array(records.length * SAMPLE_WORDS);
  const floats = new Float32Array(integers.buffer);
  for (const [row, record] of records.entries()) {
    integers.set(
      SAMPLE_INTEGERS.map((field) => record[field]),
      row * SAMPLE_WORDS,
    );
    floats.set(
      SAMPLE_FLOATS.map((field) => record[field]),
      row * SAMPLE_WORDS + SAMPLE_INTEGERS.length,
    );
  }
  return integers;
}

/** MurmurHash3's 32-bit finaliser, a bijection. */
export function mix(word: number): number {
  let x = Math.imul(word ^ (word >>> 16), 0x85ebca6b);
  x = Math.imul(x ^ (x >>> 13), 0xc2b2ae35);
  return (x ^ (x >>> 16)) >>> 0;
}
