import type { PickRowsOp, TopKOp } from "../ops.ts";
import { type Values, view } from "./memory.ts";

export function pickRows({ x, picks, out }: PickRowsOp, values: Values): void {
  for (let row = 0; row < out.rows; row++) {
    values.row(out, row).set(values.row(x, view(Int32Array, picks)[row]));
  }
}

export function topK({ x, k, out }: TopKOp, values: Values): void {
  for (let row = 0; row < x.rows; row++) {
    const entries = values.row(x, row);
    const isNan = (column: number): number => Number(Number.isNaN(entries[column]));
    const order = [...entries.keys()].sort((a, b) => isNan(b) - isNan(a) || entries[b] - entries[a] || a - b);
    const pairs = values.row(out, row);
    const columns = new Int32Array(pairs.buffer, pairs.byteOffset);
    for (let rank = 0; rank < k; rank++) {
      columns[2 * rank] = order[rank];
      pairs[2 * rank + 1] = entries[order[rank]];
    }
  }
}
