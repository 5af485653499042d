// Each op's fields as kernel arguments. This part of lowering is the same on every device.

import type {
  AcceptOp,
  BlockConvOp,
  ChainOp,
  DenseMatmulOp,
  NormOp,
  WindowAttentionOp,
} from "../graph/draft-ops.ts";
import { tensor } from "../graph/graph.ts";
import type { HalfEmbedOp, HalfMatmulOp } from "../graph/half-ops.ts";
import {
  type AttentionOp,
  type CopyRowsOp,
  type DeltaNetOp,
  type EmbedOp,
  journalWidth,
  K_TILE,
  type MatmulOp,
  type NormProjectOp,
  type RotateOp,
  type Rotation,
  type TopKOp,
} from "../graph/ops.ts";
import type { SampleOp } from "../graph/sampling.ts";
import type { Tensor } from "../graph/tensor.ts";
import { ACTIVATIONS, type LayerNormOp, type LinearOp, type PatchAttentionOp } from "../graph/vision-ops.ts";
import { halfArguments } from "./half-loader.ts";
import { type Arguments, type Binding, type Bound, bind, roundUp } from "./launch.ts";
import { PARAMS, PROLOGUES } from "./params.ts";

export function rotationArguments({ block, signs }: Rotation): { block: number; signs: Binding } {
  return { block, signs };
}

export function bindEmbed({ tokens, table, rotation, out }: EmbedOp): Bound {
  return bind(PARAMS.Embed, { ...table, ...rotationArguments(rotation), tokens, out, rows: out.rows });
}

export function bindRotate({ x, prologue, rotation, out }: RotateOp): Bound {
  const norm = prologue.kind === "none" ? undefined : prologue.norm;
  const gate = prologue.kind === "gatedHeadNorm" ? prologue.gate : undefined;
  return bind(PARAMS.Rotate, {
    ...rotationArguments(rotation),
    x,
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

export function matmulArguments(
  { x, matrix, residual, out }: MatmulOp,
  inputTile = K_TILE,
): Arguments<typeof PARAMS.Matmul> {
  return {
    x,
    weights: matrix.buffer,
    residual,
    out,
    rows: x.rows,
    inputs: roundUp(matrix.inputs, inputTile),
    outputs: matrix.outputs,
    gateUp: Number(matrix.gateUp),
    hasResidual: Number(residual !== undefined),
  };
}

export function bindMatmul(op: MatmulOp, inputTile?: number): Bound {
  return bind(PARAMS.Matmul, matmulArguments(op, inputTile));
}

export function bindHalfEmbed({ tokens, matrix, out }: HalfEmbedOp): Bound {
  return bind(PARAMS.HalfEmbed, { ...halfArguments(matrix), tokens, out, width: out.width });
}

export function bindHalfMatmul({ x, norm, matrix, residual, out }: HalfMatmulOp, narrowed: Tensor): Bound {
  return bind(PARAMS.HalfMatmul, {
    ...halfArguments(matrix),
    x,
    gain: norm?.gain,
    narrowed,
    factors: tensor(x.rows, 1),
    residual,
    out,
    rows: x.rows,
    inputs: matrix.inputs,
    outputs: matrix.outputs,
    gateUp: Number(matrix.gateUp),
    hasNorm: Number(norm !== undefined),
    hasResidual: Number(residual !== undefined),
    epsilon: norm?.epsilon ?? 0,
  });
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

export function bindDeltaNet({ step, qkv, gates, weights, state, out }: DeltaNetOp): Bound {
  return bind(PARAMS.DeltaNet, {
    ...weights,
    ...state,
    segments: step.segments,
    qkv,
    gates,
    out,
    qkvStride: qkv.width,
    journalWidth: journalWidth(weights),
  });
}

export function bindAttention(
  op: AttentionOp | WindowAttentionOp,
  work: { queries: Tensor; partials: Tensor | undefined; splits: number },
): Bound {
  const { step, qkv, weights, cache, out } = op;
  return bind(PARAMS.Attention, {
    ...("ring" in cache
      ? { ...cache, pool: cache.ring, blockTable: undefined, blocksPerSlot: 0, kvBits: 16 }
      : { ...cache, window: 0, capacity: 0, kvBits: cache.bits }),
    ...work,
    rowRecords: step.rows,
    segments: step.segments,
    qkv,
    queryGain: weights.queryNorm?.gain,
    keyGain: weights.keyNorm?.gain,
    frequencies: weights.rope.frequencies,
    axes: weights.rope.axes,
    out,
    rows: qkv.rows,
    heads: weights.heads,
    kvHeads: weights.kvHeads,
    headDim: weights.headDim,
    gated: Number(weights.gated),
    normed: Number(weights.queryNorm !== undefined),
    causal: Number(op.kind === "attention" && op.causal),
    ropePairs: weights.rope.pairs,
    ropeScale: weights.rope.scale,
    epsilon: weights.queryNorm?.epsilon ?? 0,
  });
}

export function bindTopK(
  { x, k, out }: TopKOp,
  work: { partials: Tensor | undefined; slices: number },
): Bound {
  return bind(PARAMS.TopK, { ...work, x, out, rows: x.rows, width: x.width, k });
}

export function bindCopyRows({ from, to, count, width }: CopyRowsOp): Bound {
  return bind(PARAMS.CopyRows, {
    from: from.place,
    to: to.place,
    fromIndices: from.indices,
    toIndices: to.indices,
    count,
    width,
    fromStride: from.stride,
    fromColumn: from.column,
    fromIndexed: Number(from.indices !== undefined),
    toStride: to.stride,
    toColumn: to.column,
    toIndexed: Number(to.indices !== undefined),
  });
}

export function bindSample(
  op: SampleOp,
  work: { scores: Tensor; partials: Tensor | undefined; slices: number },
): Bound {
  const { logits, masks } = op;
  return bind(PARAMS.Sample, { ...op, ...work, masks, width: logits.width, maskWords: masks?.width ?? 0 });
}

export function bindNorm({ x, norm, out }: NormOp): Bound {
  return bind(PARAMS.Norm, { ...norm, x, out, rows: x.rows, width: x.width });
}

export function denseMatmulArguments({
  x,
  matrix,
  residual,
  out,
}: DenseMatmulOp): Arguments<typeof PARAMS.DenseMatmul> {
  return {
    ...matrix,
    x,
    narrowed: undefined,
    scaleBias: matrix.scaleBias,
    residual,
    out,
    rows: x.rows,
    gateUp: Number(matrix.gateUp),
    hasResidual: Number(residual !== undefined),
  };
}

export function bindDenseMatmul(op: DenseMatmulOp, narrowed?: Tensor): Bound {
  return bind(PARAMS.DenseMatmul, { ...denseMatmulArguments(op), narrowed });
}

export function bindBlockConv(op: BlockConvOp): Bound {
  return bind(PARAMS.BlockConv, {
    ...op,
    residual: op.residual,
    rows: op.x.rows,
    width: op.x.width,
    groups: op.coefficients.width / 4,
    hasResidual: Number(op.residual !== undefined),
  });
}

export function bindChain(op: ChainOp): Bound {
  const rank = op.features.width;
  const vocab = op.successors.bytes / (2 * rank);
  return bind(PARAMS.Chain, { ...op, k: op.candidates.width / 2, rank, vocab });
}

export function bindAccept(op: AcceptOp): Bound {
  return bind(PARAMS.Accept, { ...op, stride: op.chosen.width });
}

export function bindLayerNorm({ x, norm, out }: LayerNormOp): Bound {
  return bind(PARAMS.LayerNorm, { ...norm, x, out, width: x.width });
}

export function bindLinear({ x, layer, residual, out }: LinearOp, narrowed: Tensor): Bound {
  return bind(PARAMS.Linear, {
    ...layer,
    x,
    narrowed,
    factors: tensor(x.rows, 1),
    residual,
    out,
    rows: x.rows,
    inputs: x.width,
    outputs: out.width,
    activation: ACTIVATIONS.indexOf(layer.activation),
    hasResidual: Number(residual !== undefined),
  });
}

export function bindPatchAttention(
  { qkv, cosSin, firstQuery, out }: PatchAttentionOp,
  prepared: Tensor,
): Bound {
  const sizes = {
    rows: qkv.rows,
    paddedRows: prepared.rows,
    heads: out.width / cosSin.width,
    headDim: cosSin.width,
    firstQuery,
    queries: out.rows,
  };
  return bind(PARAMS.PatchAttention, { qkv, cosSin, prepared, out, ...sizes });
}
