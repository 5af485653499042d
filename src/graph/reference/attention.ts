import { ATTENTION_HEAD, type AttentionOp, KV_BLOCK, type Rope } from "../ops.ts";
import { decodeRecord, ROW_FIELDS, type RowRecord } from "../step.ts";
import { dot, rmsNorm, sigmoid } from "./math.ts";
import { run, type Values, view } from "./memory.ts";

const KEY = 0;
const VALUE = 1;

function turn(x: Float32Array, rope: Rope, row: RowRecord): Float32Array {
  const positions = [row.timeAt, row.heightAt, row.widthAt];
  const out = x.slice();
  for (let i = 0; i < rope.pairs; i++) {
    const position = positions[view(Int32Array, rope.axes)[i]];
    const angle = Math.fround(position * view(Float32Array, rope.frequencies)[i]);
    out[i] = x[i] * Math.cos(angle) - x[i + rope.pairs] * Math.sin(angle);
    out[i + rope.pairs] = x[i + rope.pairs] * Math.cos(angle) + x[i] * Math.sin(angle);
  }
  return out;
}

export function attention({ step, mixed, weights, cache, out }: AttentionOp, values: Values): void {
  const { heads, kvHeads, rope } = weights;
  const pool = view(Float16Array, cache.pool);
  const blockTable = view(Int32Array, cache.blockTable);
  const cached = (side: number, slot: number, kvHead: number, index: number): Float16Array => {
    const block = blockTable[slot * cache.blocksPerSlot + Math.floor(index / KV_BLOCK)];
    return run(pool, ((2 * block + side) * kvHeads + kvHead) * KV_BLOCK + (index % KV_BLOCK), ATTENTION_HEAD);
  };

  for (let r = 0; r < step.rowCount; r++) {
    const row = decodeRecord(view(Int32Array, step.rows), r, ROW_FIELDS);
    if (row.slot < 0) continue;
    const part = (index: number): Float32Array => run(values.row(mixed, r), index, ATTENTION_HEAD);
    for (let m = 0; m < kvHeads; m++) {
      cached(KEY, row.slot, m, row.index).set(turn(rmsNorm(part(2 * heads + m), weights.keyNorm), rope, row));
      cached(VALUE, row.slot, m, row.index).set(part(2 * heads + kvHeads + m));
    }
    for (let head = 0; head < heads; head++) {
      const m = Math.floor(head / (heads / kvHeads));
      const q = turn(rmsNorm(part(2 * head), weights.queryNorm), rope, row);
      const scores = Array.from(
        { length: row.index + 1 },
        (_, t) => dot(q, cached(KEY, row.slot, m, t)) / Math.sqrt(ATTENTION_HEAD),
      );
      const best = scores.reduce((a, b) => Math.max(a, b));
      const sum = new Float64Array(ATTENTION_HEAD);
      let total = 0;
      for (const [t, score] of scores.entries()) {
        const share = Math.exp(score - best);
        const value = cached(VALUE, row.slot, m, t);
        total += share;
        for (let i = 0; i < ATTENTION_HEAD; i++) sum[i] += share * value[i];
      }
      const gated = part(2 * head + 1).map((gate, i) => (sum[i] / total) * sigmoid(gate));
      values.row(out, r).set(gated, head * ATTENTION_HEAD);
    }
  }
}
