import { GROUP } from "../checkpoint/types.ts";
import { DELTA_HEAD, KV_BLOCK, kvBlockBytes, type Op } from "./ops.ts";

/** 2-bit codes and one F16 scale per GROUP. */
export function ternaryBytes(outputs: number, inputs: number): number {
  return outputs * (inputs / 4 + (2 * inputs) / GROUP);
}

/** Bytes of weights and state that an op must move for `sequences` of `context` tokens each. */
export function trafficOf(op: Op, context: number, sequences = 1): number {
  switch (op.kind) {
    case "embed":
      return ternaryBytes(op.out.rows, op.out.width);
    case "product":
      return ternaryBytes(op.matrix.outputs, op.matrix.inputs);
    case "normProject":
      return op.weights.bytes;
    case "deltaNet":
      return sequences * 2 * 4 * op.weights.valueHeads * DELTA_HEAD ** 2 + op.weights.conv.bytes;
    case "attention":
      return (sequences * context * kvBlockBytes(op.weights.kvHeads)) / KV_BLOCK;
    case "rotate":
    case "pickRows":
    case "topK":
      return 0;
  }
}
