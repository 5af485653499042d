import { widenBf16 } from "../../weights/floats.ts";
import type { HalfSource } from "../../weights/types.ts";
import { tensor } from "../graph.ts";
import type { HalfEmbedOp, HalfMatmulOp } from "../half-ops.ts";
import type { HalfMatrix } from "../tensor.ts";
import { multiply } from "./linear.ts";
import { rmsNorm } from "./math.ts";
import { run, type Values, view } from "./memory.ts";

/** A reference matrix holds its parts' rows end to end, as F32. */
export function widened(parts: readonly HalfSource[]): Float32Array {
  const pieces = parts.map((part) => {
    const halves = new Uint16Array(part.outputs * part.inputs);
    part.readRows(0, part.outputs, halves);
    if (!part.isBf16) return new Float32Array(new Float16Array(halves.buffer));
    const floats = new Float32Array(halves.length);
    widenBf16(halves, floats);
    return floats;
  });
  return new Float32Array(Bun.concatArrayBuffers(pieces));
}

function rowOf({ buffer, inputs }: HalfMatrix, row: number): Float32Array {
  return run(view(Float32Array, buffer), row, inputs);
}

export function halfEmbed({ tokens, matrix, out }: HalfEmbedOp, values: Values): void {
  for (let row = 0; row < out.rows; row++)
    values.row(out, row).set(rowOf(matrix, view(Int32Array, tokens)[row]));
}

export function halfMatmul(op: HalfMatmulOp, values: Values): void {
  const u = tensor(op.x.rows, op.x.width);
  for (let row = 0; row < u.rows; row++) {
    const x = values.row(op.x, row);
    values.row(u, row).set(op.norm ? rmsNorm(x, op.norm) : x);
  }
  multiply({ ...op, x: u }, (row) => rowOf(op.matrix, row), values);
}
