import { GROUP } from "../checkpoint/types.ts";
import { WINDOW_HEAD } from "./draft-ops.ts";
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
      if (op.weights.heads === 0) return 0;
      return (sequences * context * kvBlockBytes(op.weights.kvHeads)) / KV_BLOCK;
    case "denseProduct":
      return op.matrix.data.bytes + (op.matrix.terms?.bytes ?? 0);
    case "windowAttention":
      return op.weights.heads === 0
        ? 0
        : sequences * Math.min(context, op.cache.window) * op.weights.kvHeads * 4 * WINDOW_HEAD;
    case "linear":
      return op.layer.weights.bytes;
    case "layerNorm":
    case "patchAttention":
    case "norm":
    case "blockConv":
    case "chain":
    case "sample":
    case "copyRows":
    case "rotate":
    case "topK":
      return 0;
  }
}
