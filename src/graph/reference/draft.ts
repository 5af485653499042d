import { AFFINE_GROUP } from "../../weights/drafters/types.ts";
import type { BlockConvOp, ChainOp, DenseMatmulOp, NormOp } from "../draft-ops.ts";
import type { DenseMatrix, DeviceBuffer } from "../tensor.ts";
import { multiply } from "./linear.ts";
import { dot, rmsNorm } from "./math.ts";
import { run, type Values, view } from "./memory.ts";

function bf16Row(buffer: DeviceBuffer, row: number, width: number): Float32Array {
  const halves = view(Uint16Array, buffer).subarray(row * width, (row + 1) * width);
  return new Float32Array(Uint32Array.from(halves, (half) => half << 16).buffer);
}

function denseRow({ data, terms, inputs, bits }: DenseMatrix, row: number): Float32Array {
  if (!terms) return bf16Row(data, row, inputs);
  const words = run(view(Uint32Array, data), row, (inputs * bits) / 32);
  const pairs = run(view(Float32Array, terms), row, (2 * inputs) / AFFINE_GROUP);
  return new Float32Array(inputs).map((_, i) => {
    const code = (words[(i * bits) >> 5] >>> ((i * bits) % 32)) & (2 ** bits - 1);
    const group = Math.floor(i / AFFINE_GROUP);
    return pairs[2 * group] * code + pairs[2 * group + 1];
  });
}

export function denseMatmul(op: DenseMatmulOp, values: Values): void {
  multiply(op, (row) => denseRow(op.matrix, row), values);
}

export function norm({ x, norm: weights, out }: NormOp, values: Values): void {
  for (let row = 0; row < x.rows; row++) values.row(out, row).set(rmsNorm(values.row(x, row), weights));
}

export function blockConv(op: BlockConvOp, values: Values): void {
  const { width } = op.x;
  const groups = op.coefficients.width / 4;
  for (let row = 0; row < op.x.rows; row++) {
    const sum = op.residual ? values.row(op.residual, row).slice() : new Float32Array(width);
    for (let lag = 0; lag <= Math.min(1, row % op.blockRows); lag++) {
      const base = run(view(Float32Array, op.base), 2 * op.side + lag, width);
      const computed = run(values.row(op.coefficients, row), 2 * op.side + lag, groups);
      const input = values.row(op.x, row - lag);
      for (let i = 0; i < width; i++)
        sum[i] += (base[i] + computed[Math.floor(i / (width / groups))]) * input[i];
    }
    values.row(op.out, row).set(sum);
  }
}

export function chain(op: ChainOp, values: Values): void {
  const rank = op.features.width;
  for (let which = 0; which < op.chains; which++) {
    let previous = view(Int32Array, op.anchors)[which];
    for (let row = which * op.depth; row < (which + 1) * op.depth; row++) {
      const features = values.row(op.features, row);
      const query = bf16Row(op.predecessors, previous, rank).map((value, i) => value * features[i]);
      const tokens = values.words(op.candidates).subarray(row * op.candidates.width);
      const scores = values.row(op.out, row).subarray(1);
      let best = 0;
      for (let i = 0; i < scores.length; i++) {
        const logit = values.row(op.candidates, row)[2 * i + 1];
        scores[i] = logit + dot(query, bf16Row(op.successors, tokens[2 * i], rank));
        if (scores[i] > scores[best]) best = i;
      }
      previous = tokens[2 * best];
      values.words(op.out)[row * op.out.width] = previous;
    }
  }
}
