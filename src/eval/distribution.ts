// Arithmetic on rows of logits.

/** This far below the best, a whole vocabulary adds less than 1e-7 to the sum. */
const NEGLIGIBLE = 30;

/** A row has up to a quarter of a million logits, so exp is a table. */
const STEPS = 256;
const TABLE = Float64Array.from({ length: NEGLIGIBLE * STEPS + 1 }, (_, i) => Math.exp(-i / STEPS));

/** exp(-gap), for a gap from 0 to NEGLIGIBLE, within one part in 1e8. */
function decay(gap: number): number {
  const step = (gap * STEPS) | 0;
  const rest = gap - step / STEPS;
  return TABLE[step] * (1 - rest + 0.5 * rest * rest);
}

function logSumExp(logits: Float32Array, best: number): number {
  let total = 0;
  for (let id = 0; id < logits.length; id++) {
    const gap = best - logits[id];
    if (gap < NEGLIGIBLE) total += decay(gap);
  }
  return best + Math.log(total);
}

export interface Distribution {
  readonly logits: Float32Array;
  /** A token's log-probability is its logit less this. */
  readonly logTotal: number;
}

/** `best` is the largest of the logits. */
export function distributionOf(logits: Float32Array, best: number): Distribution {
  return { logits, logTotal: logSumExp(logits, best) };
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
