// Each op's fields as kernel arguments. This part of lowering is the same on every device.

import {
  type AttentionOp,
  type DeltaNetOp,
  type EmbedOp,
  journalWidth,
  type NormProjectOp,
  type PickRowsOp,
  type ProductOp,
  type RotateOp,
  type TopKOp,
} from "../graph/ops.ts";
import type { Tensor } from "../graph/tensor.ts";
import { type Arguments, type Bound, bind } from "./launch.ts";
import { PARAMS, PROLOGUES } from "./params.ts";

export function bindEmbed({ tokens, table, signs, out }: EmbedOp): Bound {
  return bind(PARAMS.Embed, { ...table, tokens, signs, out, rows: out.rows });
}

export function bindRotate({ x, prologue, signs, out }: RotateOp): Bound {
  const norm = prologue.kind === "none" ? undefined : prologue.norm;
  const gate = prologue.kind === "gatedHeadNorm" ? prologue.gate : undefined;
  return bind(PARAMS.Rotate, {
    x,
    signs,
    gain: norm?.gain,
    gate,
    out,
    rows: x.rows,
    width: x.width,
    prologue: PROLOGUES.indexOf(prologue.kind),
    gateStride: gate?.width ?? 0,
    epsilon: norm?.epsilon ?? 0,
  });
}

export function productArguments({ x, matrix, residual, out }: ProductOp): Arguments<typeof PARAMS.Product> {
  return {
    x,
    weights: matrix.buffer,
    residual,
    out,
    rows: x.rows,
    inputs: matrix.inputs,
    outputs: matrix.outputs,
    paired: Number(matrix.paired),
    hasResidual: Number(residual !== undefined),
  };
}

export function bindProduct(op: ProductOp): Bound {
  return bind(PARAMS.Product, productArguments(op));
}

export function bindNormProject({ x, norm, weights, out }: NormProjectOp): Bound {
  return bind(PARAMS.NormProject, {
    ...norm,
    x,
    weights,
    out,
    rows: x.rows,
    inputs: x.width,
    outputs: out.width,
  });
}

export function bindDeltaNet({ step, mixed, gates, weights, state, out }: DeltaNetOp): Bound {
  return bind(PARAMS.DeltaNet, {
    ...weights,
    ...state,
    segments: step.segments,
    mixed,
    gates,
    out,
    mixedStride: mixed.width,
    journalWidth: journalWidth(weights),
  });
}

export function bindAttention(
  { step, mixed, weights, cache, out }: AttentionOp,
  work: { queries: Tensor; partials: Tensor | undefined; splits: number },
): Bound {
  return bind(PARAMS.Attention, {
    ...cache,
    ...work,
    rowRecords: step.rows,
    segments: step.segments,
    mixed,
    queryGain: weights.queryNorm.gain,
    keyGain: weights.keyNorm.gain,
    frequencies: weights.rope.frequencies,
    axes: weights.rope.axes,
    out,
    rows: mixed.rows,
    heads: weights.heads,
    kvHeads: weights.kvHeads,
    ropePairs: weights.rope.pairs,
    epsilon: weights.queryNorm.epsilon,
  });
}

export function bindPickRows({ x, picks, out }: PickRowsOp): Bound {
  return bind(PARAMS.PickRows, { x, picks, out, rows: out.rows, width: out.width });
}

export function bindTopK(
  { x, k, out }: TopKOp,
  work: { partials: Tensor | undefined; slices: number },
): Bound {
  return bind(PARAMS.TopK, { ...work, x, out, rows: x.rows, width: x.width, k });
}
