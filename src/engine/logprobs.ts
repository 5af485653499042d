import type { SampledToken } from "./request.ts";

/** This far below the best, a whole vocabulary adds less than 1e-7 to the sum. */
export const NEGLIGIBLE = 30;

/** A token's log-probability, and the `count` likeliest tokens with theirs, the lower id first on ties. */
export function withLogprobs(token: number, logits: Float32Array, count: number): SampledToken {
  const leaders: number[] = [];
  const kept = Math.max(count, 1);
  let bar = Number.NEGATIVE_INFINITY;
  for (let id = 0; id < logits.length; id++) {
    if (logits[id] <= bar) continue;
    let rank = leaders.length;
    while (rank > 0 && logits[leaders[rank - 1]] < logits[id]) rank--;
    leaders.splice(rank, 0, id);
    if (leaders.length > kept) leaders.pop();
    if (leaders.length === kept) bar = logits[leaders[kept - 1]];
  }
  const best = logits[leaders[0]];
  let sum = 0;
  for (let id = 0; id < logits.length; id++)
    if (logits[id] > best - NEGLIGIBLE) sum += Math.exp(logits[id] - best);
  const logprobOf = (id: number): number => logits[id] - best - Math.log(sum);
  const top = leaders.slice(0, count).map((id) => ({ token: id, logprob: logprobOf(id) }));
  return { token, logprob: logprobOf(token), top };
}
