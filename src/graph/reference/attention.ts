import { WINDOW_HEAD, type WindowAttentionOp } from "../draft-ops.ts";
import { ATTENTION_HEAD, type AttentionOp, KV_BLOCK, type Rope } from "../ops.ts";
import { decodeRecord, ROW_FIELDS, type RowRecord, SEGMENT_FIELDS } from "../step.ts";
import { type Entry, halfEntry, poolEntry } from "./kv.ts";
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

/** What differs between the two kinds of attention. */
interface Kind {
  readonly head: number;
  /** Parts of `qkv` for each query head: with a gate there are two. */
  readonly parts: 1 | 2;
  cached(side: number, slot: number, kvHead: number, index: number): Entry;
  /** The first and the last index that a row sees. */
  visible(row: RowRecord): readonly [number, number];
}

function attend(
  { step, qkv, weights, out }: AttentionOp | WindowAttentionOp,
  kind: Kind,
  values: Values,
): void {
  const { heads, kvHeads, rope } = weights;
  const { cached, parts } = kind;
  const live = Array.from({ length: step.rowCount }, (_, r) => ({
    r,
    row: decodeRecord(view(Int32Array, step.rows), r, ROW_FIELDS),
    part: (index: number): Float32Array => run(values.row(qkv, r), index, kind.head),
  })).filter(({ row }) => row.slot >= 0);

  for (const { row, part } of live) {
    for (let m = 0; m < kvHeads; m++) {
      cached(KEY, row.slot, m, row.index).store(
        turn(rmsNorm(part(parts * heads + m), weights.keyNorm), rope, row),
      );
      cached(VALUE, row.slot, m, row.index).store(part(parts * heads + kvHeads + m));
    }
  }
  for (const { r, row, part } of live) {
    for (let head = 0; head < heads; head++) {
      const [first, last] = kind.visible(row);
      const m = Math.floor(head / (heads / kvHeads));
      const q = turn(rmsNorm(part(parts * head), weights.queryNorm), rope, row);
      const scores = Array.from(
        { length: last - first + 1 },
        (_, t) => dot(q, cached(KEY, row.slot, m, first + t).load()) / Math.sqrt(kind.head),
      );
      const best = scores.reduce((a, b) => Math.max(a, b));
      const sum = new Float64Array(kind.head);
      let total = 0;
      for (const [t, score] of scores.entries()) {
        const share = Math.exp(score - best);
        const value = cached(VALUE, row.slot, m, first + t).load();
        total += share;
        for (let i = 0; i < kind.head; i++) sum[i] += share * value[i];
      }
      const gates = parts === 2 ? part(2 * head + 1).map(sigmoid) : undefined;
      values.row(out, r).set(
        sum.map((value, i) => (value / total) * (gates?.[i] ?? 1)),
        head * kind.head,
      );
    }
  }
}

export function attention(op: AttentionOp, values: Values): void {
  const pool = view(Uint8Array, op.cache.pool).buffer as ArrayBuffer;
  const blockTable = view(Int32Array, op.cache.blockTable);
  const cached: Kind["cached"] = (side, slot, kvHead, index) => {
    const block = blockTable[slot * op.cache.blocksPerSlot + Math.floor(index / KV_BLOCK)];
    const tile = (2 * block + side) * op.weights.kvHeads + kvHead;
    return poolEntry(pool, op.cache.bits, tile, index % KV_BLOCK);
  };
  attend(op, { head: ATTENTION_HEAD, parts: 2, cached, visible: (row) => [0, row.index] }, values);
}

export function windowAttention(op: WindowAttentionOp, values: Values): void {
  const { capacity, window } = op.cache;
  const ring = view(Float16Array, op.cache.ring);
  const cached: Kind["cached"] = (side, slot, kvHead, index) =>
    halfEntry(
      run(
        ring,
        ((2 * slot + side) * op.weights.kvHeads + kvHead) * capacity + (index % capacity),
        WINDOW_HEAD,
      ),
    );
  const visible: Kind["visible"] = (row) => {
    const { start, rows } = decodeRecord(view(Int32Array, op.step.segments), row.segment, SEGMENT_FIELDS);
    return [Math.max(0, row.index - window + 1), start + rows - 1];
  };
  attend(op, { head: WINDOW_HEAD, parts: 1, cached, visible }, values);
}
