import {
  maskAllows,
  mix,
  SAMPLE_FLOATS,
  SAMPLE_INTEGERS,
  SAMPLE_WORDS,
  SAMPLED,
  type SampleInputs,
  type SampleOp,
  type SampleRecord,
} from "../sampling.ts";
import { type Values, view } from "./memory.ts";
import { writeLargest } from "./select.ts";

export function recordOf(op: SampleInputs, row: number): SampleRecord {
  const integers = view(Int32Array, op.records).subarray(row * SAMPLE_WORDS);
  const floats = view(Float32Array, op.records).subarray(row * SAMPLE_WORDS + SAMPLE_INTEGERS.length);
  return Object.fromEntries([
    ...SAMPLE_INTEGERS.map((field, i) => [field, integers[i]]),
    ...SAMPLE_FLOATS.map((field, i) => [field, floats[i]]),
  ]);
}

/** `tokens` says whose each logit is, unless they are the whole vocabulary's. */
export function penalised(
  op: SampleInputs,
  logits: Float32Array,
  record: SampleRecord,
  vocab: number,
  tokens?: readonly number[],
): Float32Array {
  if (record.slot < 0) return logits;
  const counts = view(Int32Array, op.counts)
    .subarray(record.slot * vocab, (record.slot + 1) * vocab)
    .map((entry) => (record.since === 0 ? entry : entry >= record.since ? 2 : 0));
  for (let i = 0; i < record.drafts; i++) counts[view(Int32Array, op.tokens)[record.firstDraft + i]] += 2;
  return logits.map((logit, i) => {
    const token = tokens?.[i] ?? i;
    if (counts[token] === 0) return logit;
    const generated = counts[token] >> 1;
    const repeated = logit > 0 ? logit / record.repetition : logit * record.repetition;
    return generated > 0 ? repeated - (record.presence + generated * record.frequency) : repeated;
  });
}

/** The least score that passes top-k, and then top-p among those. */
export function cutoff(
  scores: Float32Array,
  weightOf: (score: number) => number,
  { topK, topP }: SampleRecord,
): number {
  const falling = scores.toSorted().reverse();
  const kept =
    topK > 0 && topK < scores.length ? falling.filter((score) => score >= falling[topK - 1]) : falling;
  if (topP >= 1) return kept[kept.length - 1];
  let missing = topP * kept.reduce((sum, score) => sum + weightOf(score), 0);
  for (const score of kept) {
    missing -= weightOf(score);
    if (missing <= 0) return score;
  }
  return kept[kept.length - 1];
}

/**
 * Gumbel noise for a token. The winners come from small `uniform`, where F32 is finest, so the tail is as
 * good as 32 bits allow.
 */
export function noise(token: number, { key0, key1 }: SampleRecord): number {
  const uniform = Math.min((mix(mix(token ^ key0) + key1) + 0.5) / 2 ** 32, 1 - 2 ** -24);
  return -Math.log(-Math.log1p(-uniform));
}

function draw(scores: Float32Array, record: SampleRecord): number {
  const best = scores.reduce((a, b) => Math.max(a, b));
  if (Number.isNaN(best)) return scores.findIndex(Number.isNaN);
  if (record.temperature === 0 || !Number.isFinite(best)) return scores.indexOf(best);
  const logWeightOf = (score: number): number => (score - best) / record.temperature;
  const least = cutoff(scores, (score) => Math.exp(logWeightOf(score)), record);
  const noisy = Float64Array.from(scores, (score, token) =>
    score >= least && Math.exp(logWeightOf(score)) >= record.minP
      ? logWeightOf(score) + noise(token, record)
      : Number.NEGATIVE_INFINITY,
  );
  return noisy.indexOf(noisy.reduce((a, b) => Math.max(a, b)));
}

function biased(op: SampleOp, logits: Float32Array, { biasRow }: SampleRecord): Float32Array {
  if (biasRow < 0) return logits;
  const biases = view(Float32Array, op.biases).subarray(biasRow * logits.length);
  return logits.map((logit, token) => logit + biases[token]);
}

function masked({ masks }: SampleOp, values: Values, row: number, logits: Float32Array): Float32Array {
  if (!masks) return logits;
  const mask = values.words(masks).subarray(row * masks.width);
  return logits.map((logit, token) => (maskAllows(mask, token) ? logit : Number.NEGATIVE_INFINITY));
}

export function sample(op: SampleOp, values: Values): void {
  for (let row = 0; row < op.logits.rows; row++) {
    const [logits, out] = [values.row(op.logits, row), values.row(op.out, row)];
    const record = recordOf(op, row);
    const allowed = masked(op, values, row, biased(op, logits, record));
    const token = draw(penalised(op, allowed, record, logits.length), record);
    values.words(op.out)[row * SAMPLED.width + SAMPLED.token] = token;
    out[SAMPLED.logit] = logits[token];
    if (record.likeliest === 0) continue;
    writeLargest(logits, record.likeliest, out.subarray(SAMPLED.likeliest));
    const largest = out[SAMPLED.likeliest + 1];
    out[SAMPLED.logSum] = Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit - largest), 0));
  }
}
