import type { CopyRowsOp, Rows, TopKOp } from "../ops.ts";
import { type Values, view } from "./memory.ts";

export function copyRows({ from, to, count, width }: CopyRowsOp, values: Values): void {
  const wordsOf = (place: Rows["place"]): Int32Array =>
    "format" in place ? values.words(place) : view(Int32Array, place);
  const rowOf = ({ place, stride, column, indices }: Rows, i: number): Int32Array | undefined => {
    const words = wordsOf(place);
    const index = indices ? wordsOf(indices)[i] : i;
    return index < 0 ? undefined : words.subarray(index * stride + column, index * stride + column + width);
  };
  for (let i = 0; i < count; i++) {
    const source = rowOf(from, i);
    if (source) rowOf(to, i)?.set(source);
  }
}

/** Writes the k largest entries as (column, value) pairs. */
export function writeLargest(entries: Float32Array, k: number, pairs: Float32Array): void {
  const isNan = (column: number): number => Number(Number.isNaN(entries[column]));
  const order = [...entries.keys()].sort((a, b) => isNan(b) - isNan(a) || entries[b] - entries[a] || a - b);
  const columns = new Int32Array(pairs.buffer, pairs.byteOffset, pairs.length);
  for (let rank = 0; rank < k; rank++) {
    columns[2 * rank] = order[rank];
    pairs[2 * rank + 1] = entries[order[rank]];
  }
}

export function topK({ x, k, out }: TopKOp, values: Values): void {
  for (let row = 0; row < x.rows; row++) writeLargest(values.row(x, row), k, values.row(out, row));
}
