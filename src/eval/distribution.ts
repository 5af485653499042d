// Arithmetic on rows of logits. A file's worth is hundreds of millions of them, so exp is a table.

import { NEGLIGIBLE } from "../engine/logprobs.ts";

const STEPS = 256;
const TABLE = Float64Array.from({ length: NEGLIGIBLE * STEPS + 1 }, (_, i) => Math.exp(-i / STEPS));

/** exp(-gap), for a gap from 0 to NEGLIGIBLE, within one part in 1e8. */
function decay(gap: number): number {
  const step = (gap * STEPS) | 0;
  const rest = gap - step / STEPS;
  return TABLE[step] * (1 - rest + 0.5 * rest * rest);
}

export interface Distribution {
  readonly logits: Float32Array;
  /** A token's log-probability is its logit less this. */
  readonly logTotal: number;
}

/** `best` is the largest of the logits. */
export function distributionOf(logits: Float32Array, best: number): Distribution {
  let total = 0;
  for (let id = 0; id < logits.length; id++) {
    const gap = best - logits[id];
    if (gap < NEGLIGIBLE) total += decay(gap);
  }
  return { logits, logTotal: best + Math.log(total) };
}

/** KL(p || q), in nats. */
export function divergence(p: Distribution, q: Distribution): number {
  const shift = q.logTotal - p.logTotal;
  let sum = 0;
  for (let id = 0; id < p.logits.length; id++) {
    const gap = p.logTotal - p.logits[id];
    if (gap < NEGLIGIBLE) sum += decay(gap) * (p.logits[id] - q.logits[id] + shift);
  }
  return Math.max(sum, 0);
}
