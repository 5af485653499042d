// Kernels and launch sizes for every op but the rotations, ternary and drafter matmuls, the delta net and attention.

import type { DenseMatmulOp, WindowAttentionOp } from "../../graph/draft-ops.ts";
import { tensor } from "../../graph/graph.ts";
import { HALF_TILE, type HalfMatmulOp } from "../../graph/half-ops.ts";
import {
  type AttentionOp,
  type DeltaNetOp,
  K_TILE,
  type MatmulOp,
  type NormProjectOp,
  type Op,
  type RotateOp,
  type TopKOp,
} from "../../graph/ops.ts";
import { MAX_LOGPROBS, type SampleOp } from "../../graph/sampling.ts";
import type { LinearOp, PatchAttentionOp } from "../../graph/vision-ops.ts";
import {
  bindAccept,
  bindBlockConv,
  bindChain,
  bindCopyRows,
  bindEmbed,
  bindHalfEmbed,
  bindHalfMatmul,
  bindLayerNorm,
  bindLinear,
  bindNorm,
  bindNormProject,
  bindPatchAttention,
  bindSample,
  bindTopK,
} from "../arguments.ts";
import { ceilDiv, type Launch, launch, roundUp, type Shape } from "../launch.ts";
import { SIZES } from "./layout.ts";

const { LANES, TILE } = SIZES;
export const SIMDS = 8;
const THREADS = SIMDS * LANES;
const COLUMNS_A_SLICE = 2048;

export function shape(grid: Shape["grid"], simds = SIMDS): Shape {
  return { grid, threads: simds * LANES };
}

function normProject(op: NormProjectOp): Launch {
  const { rows, width } = op.out;
  const grid = [ceilDiv(width, SIZES.PROJECT_SIDE), ceilDiv(rows, SIZES.PROJECT_SIDE)] as const;
  return launch("norm_project_tiled", bindNormProject(op), shape(grid));
}

function halfMatmul(op: HalfMatmulOp): Launch[] {
  const { outputs, inputs } = op.matrix;
  const bands = op.x.rows > TILE ? 2 : 1;
  const rows = roundUp(op.x.rows, op.phase === "decode" ? bands * TILE : HALF_TILE);
  const bound = bindHalfMatmul(op, tensor(rows, inputs / 2));
  return [
    launch("half_narrow", bound, shape([rows / TILE], TILE)),
    op.phase === "decode"
      ? launch(`half_decode_${bands}`, bound, shape([rows / (bands * TILE), ceilDiv(outputs, 2 * TILE)]))
      : launch(
          "half_prefill",
          bound,
          shape([ceilDiv(rows, 2 * HALF_TILE), ceilDiv(outputs, 2 * HALF_TILE)], 4),
        ),
  ];
}

function sample(op: SampleOp): Launch[] {
  const { rows, width } = op.logits;
  const slices = ceilDiv(width, SIZES.SAMPLE_SLICE);
  const scores = tensor(rows, slices * (SIZES.SAMPLE_SLICE + THREADS));
  // The likeliest tokens are searched for as top-k searches. Each slice leaves its own, and a sum.
  const searched = searchedSlices(width);
  const partials = tensor(rows, 2 * searched * (MAX_LOGPROBS + 1));
  const bound = bindSample(op, { scores, partials, slices: searched });
  return [
    launch("sample_scores", bound, shape([slices, rows])),
    launch("sample_likeliest", bound, shape([searched, rows])),
    launch("sample_draw", bound, shape([rows])),
  ];
}

function searchedSlices(width: number): number {
  return Math.min(ceilDiv(width, COLUMNS_A_SLICE), LANES);
}

function topK(op: TopKOp): Launch[] {
  const { rows, width } = op.x;
  const slices = searchedSlices(width);
  const bound = bindTopK(op, { partials: tensor(rows, 2 * slices * op.k), slices });
  return [
    launch("top_k_slices", bound, shape([slices, rows])),
    launch("top_k_merge", bound, shape([rows], 1)),
  ];
}

function linear(op: LinearOp): Launch[] {
  const side = SIZES.LINEAR_SIDE;
  const rows = roundUp(op.x.rows, side);
  const bound = bindLinear(op, tensor(rows, roundUp(op.x.width, side) / 2));
  return [
    launch("linear_narrow", bound, shape([rows / TILE], TILE)),
    launch("linear_tiles", bound, shape([ceilDiv(op.out.width, side), rows / side], 4)),
  ];
}

function patchAttention(op: PatchAttentionOp): Launch[] {
  const { PATCH_KEYS, PATCH_QUERIES, PATCH_SIMDS } = SIZES;
  const { rows, width } = op.qkv;
  const prepared = tensor(roundUp(rows, PATCH_KEYS), width / 2);
  const bound = bindPatchAttention(op, prepared);
  const grid = [ceilDiv(op.out.rows, PATCH_SIMDS * PATCH_QUERIES), op.out.width / op.cosSin.width] as const;
  return [
    launch("patch_prepare", bound, shape([prepared.rows])),
    launch(`patch_attend_${op.cosSin.width}`, bound, shape(grid, PATCH_SIMDS)),
  ];
}

export function launchesOf(
  op: Exclude<Op, RotateOp | MatmulOp | DeltaNetOp | DenseMatmulOp | AttentionOp | WindowAttentionOp>,
): Launch[] {
  if (op.kind === "copyRows") {
    return [launch("copy_rows", bindCopyRows(op), shape([ceilDiv(op.width, SIZES.COPY_WORDS), op.count]))];
  }
  const { rows, width } = op.out;
  switch (op.kind) {
    case "embed":
      return [launch("embed", bindEmbed(op), shape([ceilDiv(width, K_TILE), rows]))];
    case "halfEmbed":
      return [launch("half_embed", bindHalfEmbed(op), shape([rows]))];
    case "halfMatmul":
      return halfMatmul(op);
    case "normProject":
      return [normProject(op)];
    case "topK":
      return topK(op);
    case "sample":
      return sample(op);
    case "norm":
      return [launch("rms_norm", bindNorm(op), shape([rows]))];
    case "blockConv":
      return [launch("block_conv", bindBlockConv(op), shape([ceilDiv(width, 4 * THREADS), rows]))];
    case "layerNorm":
      return [launch("layer_norm", bindLayerNorm(op), shape([op.x.rows]))];
    case "linear":
      return linear(op);
    case "patchAttention":
      return patchAttention(op);
    case "accept":
      return [launch("accept_drafts", bindAccept(op), shape([1]))];
    case "chain":
      return [launch("walk_chain", bindChain(op), shape([op.chains]))];
  }
}
