// Launch shapes for the vision tower.

import { tensor } from "../../graph/graph.ts";
import type { LinearOp, PatchAttentionOp } from "../../graph/vision-ops.ts";
import { bindLinear, bindPatchAttention } from "../arguments.ts";
import { type Bound, ceilDiv, type Launch, launch, roundUp } from "../launch.ts";
import { TILE_BLOCK } from "./half.ts";
import type { Gpu } from "./matmuls.ts";
import { CUDA_CONSTANTS } from "./params.ts";

const { LINEAR_TILE, PATCH_QUERIES, PATCH_STRIDE, ROW_THREADS, WIDE_OUTPUTS, WIDE_RING_BYTES } =
  CUDA_CONSTANTS;

/** Takes the tile that should end soonest. A wave costs 1 for each warp group's 64 rows, and 1 for the weights. */
function hopperLinear({ out }: LinearOp, bound: Bound, gpu: Gpu): Launch {
  const columns = ceilDiv(out.width, WIDE_OUTPUTS);
  const cost = (groups: number): number =>
    ceilDiv(columns * ceilDiv(out.rows, 64 * groups), gpu.smCount) * (groups + 1);
  const groups = [1, 2, 4].reduce((best, other) => (cost(other) < cost(best) ? other : best));
  return launch(`linear_hopper_${groups}`, bound, {
    grid: [columns, ceilDiv(out.rows, 64 * groups)],
    threads: 128 * groups,
    sharedBytes: WIDE_RING_BYTES + 1024,
  });
}

export function linear(op: LinearOp, gpu: Gpu): Launch[] {
  const { rows, width } = op.x;
  const bound = bindLinear(op, tensor(rows, width / 2));
  return [
    launch("linear_narrow", bound, { grid: [rows], threads: ROW_THREADS }),
    gpu.hopper
      ? hopperLinear(op, bound, gpu)
      : launch(`linear_${op.layer.activation}`, bound, {
          grid: [ceilDiv(op.out.width, LINEAR_TILE), ceilDiv(rows, LINEAR_TILE)],
          ...TILE_BLOCK,
        }),
  ];
}

export function patchAttention(op: PatchAttentionOp): Launch[] {
  const prepared = tensor(
    roundUp(op.qkv.rows, PATCH_QUERIES),
    ((op.qkv.width / op.cosSin.width) * PATCH_STRIDE) / 2,
  );
  const bound = bindPatchAttention(op, prepared);
  return [
    launch(`patch_prepare_${op.cosSin.width}`, bound, { grid: [prepared.rows], threads: ROW_THREADS }),
    launch(`patch_attend_${op.cosSin.width}`, bound, {
      grid: [ceilDiv(op.out.rows, PATCH_QUERIES), op.out.width / op.cosSin.width],
      threads: PATCH_QUERIES,
    }),
  ];
}
