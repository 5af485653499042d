// Kernels and launch sizes for attention, and for the rotation that may share its last launch.

import type { WindowAttentionOp } from "../../graph/draft-ops.ts";
import { tensor } from "../../graph/graph.ts";
import { type AttentionOp, K_TILE, type Op, type RotateOp } from "../../graph/ops.ts";
import { bindAttention, rotationArguments } from "../arguments.ts";
import { bind, ceilDiv, type Launch, launch, type Shape } from "../launch.ts";
import { shape } from "./launches.ts";
import { METAL_PARAMS, SIZES } from "./layout.ts";
import { attentionOption, withOption } from "./options.ts";
import { type Choice, packedQueriesOf, queriesOf, roundingOf, usesTensorOps } from "./variants.ts";

const { LANES, TILE, WIDE_QUERIES } = SIZES;

/**
 * `splits` is the same at every width, because it decides the order of a row's sums. A window needs fewer:
 * it is short, and always has a block of rows.
 */
const KINDS = {
  attention: { kernels: "attention", splits: LANES },
  windowAttention: { kernels: "window", splits: 8 },
} as const;

/** Whether `next` is a rotation that the merge of `op` can do as well. */
export function mergeCanRotate(op: Op, next: Op | undefined): next is RotateOp {
  if (op.kind !== "attention" || op.step.phase !== "decode" || next?.kind !== "rotate") return false;
  // A threadgroup merges one tile of the row, so the transform may reach no further.
  if (next.out.block > K_TILE || next.out.width % K_TILE !== 0) return false;
  // In that kernel a SIMD-group stays within one head.
  if (!op.causal || op.weights.headDim < 4 * LANES) return false;
  return next.x === op.out && next.prologue.kind === "none" && next.out.phase === "decode";
}

export function attention(
  op: AttentionOp | WindowAttentionOp,
  choice: Choice,
  rotation?: RotateOp,
): Launch[] {
  const launches = f16Launches(op, choice, rotation);
  const option = op.kind === "attention" && attentionOption(op.weights.headDim, op.cache.bits);
  return option ? withOption(option, launches) : launches;
}

function f16Launches(op: AttentionOp | WindowAttentionOp, choice: Choice, rotation?: RotateOp): Launch[] {
  const { kernels, splits } = KINDS[op.kind];
  const { qkv, step, out } = op;
  const { rows } = qkv;
  const { heads, kvHeads, headDim: head } = op.weights;
  const decoding = step.phase === "decode";
  const partials = decoding ? tensor(rows, heads * splits * (head + SIZES.PARTIAL_EXTRA)) : undefined;
  const bound = bindAttention(op, { queries: tensor(rows, (heads * head) / 2), partials, splits });
  const prepare = launch(`${kernels}_prepare`, bound, shape([heads + kvHeads, rows], 1));
  if (heads === 0) return [prepare];
  const packedShape = (queries: number, depth: number, simds: number): Shape =>
    shape([ceilDiv((rows * heads) / kvHeads, queries), kvHeads * step.segmentCount, depth], simds);
  if (!decoding) {
    const queries = queriesOf(choice);
    if (usesTensorOps(choice.attention))
      return [prepare, launch("tensor_attention_prefill", bound, packedShape(queries, 1, queries / TILE))];
    const grid = [heads, ceilDiv(rows, queries), step.segmentCount] as const;
    return [prepare, launch(`${kernels}_prefill_${queries}`, bound, shape(grid, 4))];
  }

  const splitShape = shape([rows, kvHeads * ceilDiv(heads / kvHeads, TILE), splits], 4);
  const causal = op.kind === "attention" && op.causal;
  const tensorOps = causal && usesTensorOps(choice.verify);
  const alone = op.kind === "attention" && !tensorOps && rows === 1 && heads / kvHeads <= TILE;
  const attend = (): Launch => {
    const wide = packedShape(WIDE_QUERIES, splits, WIDE_QUERIES / TILE);
    if (tensorOps) return launch("tensor_attention_packed", bound, wide);
    const queries = (ceilDiv(rows, step.segmentCount) * heads) / kvHeads;
    const packed = causal && rows > step.segmentCount ? packedQueriesOf(choice, queries) : 0;
    if (packed === 0) return launch(`${kernels}_split`, bound, splitShape);
    return launch(
      `attention_packed_${packed}`,
      bound,
      packed === WIDE_QUERIES ? wide : packedShape(packed, splits, 4),
    );
  };
  const split = alone ? [launch("attention_alone", bound, splitShape)] : [prepare, attend()];
  if (!rotation)
    return [...split, launch("attention_merge", bound, shape([heads, rows], ceilDiv(head, 4 * LANES)))];
  const merged = bind(METAL_PARAMS.MergeRotate, {
    rowRecords: step.rows,
    qkv,
    partials,
    ...rotationArguments(rotation.rotation),
    out,
    rotated: rotation.out,
    rows,
    heads,
    kvHeads,
    headDim: head,
    gated: Number(op.weights.gated),
    splits,
    ...roundingOf(choice, rotation.out),
  });
  return [...split, launch("attention_merge_rotate", merged, shape([out.width / K_TILE, rows]))];
}
