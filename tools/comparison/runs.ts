// A prompt and its continuation on one engine, and how far two such runs are apart.

import type { Engine } from "../../src/engine/engine.ts";
import type { Prediction } from "../../src/engine/prediction.ts";
import { distributionOf, divergence } from "../../src/eval/distribution.ts";
import { bytesOf } from "../../src/util/files.ts";
import { LOGIT_LIMITS } from "../oracle/target.ts";

/** Each back end may be as far from the true logits as an oracle allows, and in opposite directions. */
export const LIMITS = { sameTokens: 0.99, meanKl: 1e-3, largestError: 2 * LOGIT_LIMITS.exact };

/** Each kind of decode matmul has one of these. They add up to 128. */
const WIDTHS = [1, 2, 3, 4, 8, 1, 16, 29, 64];
export const MAX_TENTATIVE = 15;

export interface Run {
  readonly prompt: readonly number[];
  readonly generated: readonly number[];
  /** With its logits, after each token of both. */
  readonly rows: readonly Prediction[];
}

/** Decodes one token at a time: greedily, or those of `forced`. */
export function serialRun(
  engine: Engine,
  prompt: readonly number[],
  steps: number,
  forced: readonly number[] = [],
): Run {
  using sequence = engine.open();
  const generated = [...forced];
  const rows = engine.score(sequence, prompt, { logits: true });
  for (let step = 0; step < steps; step++) {
    generated[step] ??= rows[rows.length - 1].token;
    rows.push(...engine.decode([{ sequence, tokens: [generated[step]] }], { logits: true })[0]);
  }
  return { prompt, generated, rows };
}

/**
 * Does a run again, with its continuation in verify passes of many widths, which `turn` rotates. Returns the
 * first position with other bits: in the best logit within the prompt, and in any logit after it.
 */
export function firstChange(
  engine: Engine,
  { prompt, generated, rows }: Run,
  turn: number,
): number | undefined {
  using sequence = engine.open();
  const changed = engine.score(sequence, prompt).findIndex(({ top }, i) => !Bun.deepEquals(top, rows[i].top));
  if (changed >= 0) return changed;
  for (let pass = turn; sequence.length < rows.length; pass++) {
    const from = sequence.length;
    const tokens = generated.slice(from - prompt.length).slice(0, WIDTHS[pass % WIDTHS.length]);
    engine.decode([{ sequence, tokens, tentative: Math.min(tokens.length - 1, MAX_TENTATIVE) }]);
    const row = tokens.findIndex(
      (_, i) =>
        Buffer.compare(bytesOf(engine.logits(i)), bytesOf(rows[from + i].logits as Float32Array)) !== 0,
    );
    if (row >= 0) return from + row;
  }
  return undefined;
}

export interface Agreement {
  /** Where the likeliest tokens differ, and how far apart the two are in the wanted logits. */
  readonly others: readonly { readonly position: number; readonly gap: number }[];
  readonly meanKl: number;
  readonly largestError: number;
  readonly passed: boolean;
}

export function agreementOf(got: readonly Prediction[], wanted: readonly Prediction[]): Agreement {
  const others: { position: number; gap: number }[] = [];
  let [meanKl, largestError] = [0, 0];
  for (const [position, { token }] of got.entries()) {
    const [ours, theirs] = [got[position], wanted[position]].map(({ logits, top }) =>
      distributionOf(logits as Float32Array, top[0].logit),
    );
    meanKl += divergence(theirs, ours) / got.length;
    for (let id = 0; id < ours.logits.length; id++)
      largestError = Math.max(largestError, Math.abs(ours.logits[id] - theirs.logits[id]));
    const best = wanted[position].token;
    if (token !== best) others.push({ position, gap: theirs.logits[best] - theirs.logits[token] });
  }
  const passed =
    1 - others.length / got.length >= LIMITS.sameTokens &&
    meanKl <= LIMITS.meanKl &&
    largestError <= LIMITS.largestError;
  return { others, meanKl, largestError, passed };
}
