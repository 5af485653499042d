// Launch shapes for the matmuls of BF16 and F16 models.

import { tensor } from "../../graph/graph.ts";
import type { HalfMatmulOp } from "../../graph/half-ops.ts";
import { bindHalfMatmul } from "../arguments.ts";
import { ceilDiv, type Launch, launch, type Shape } from "../launch.ts";
import { CUDA_CONSTANTS } from "./params.ts";

const { HALF_WARPS, LINEAR_STAGES, LINEAR_TILE, ROW_THREADS, STAGE_INPUTS } = CUDA_CONSTANTS;

/** A block of `sumTile` in cuda/matmul/half_tiles.cuh. */
export const TILE_BLOCK: Omit<Shape, "grid"> = {
  threads: 2 * LINEAR_TILE,
  sharedBytes: LINEAR_STAGES * 2 * LINEAR_TILE * 2 * STAGE_INPUTS + 1024,
};

export function halfMatmul(op: HalfMatmulOp): Launch[] {
  const { rows, width } = op.x;
  const { outputs } = op.matrix;
  const bound = bindHalfMatmul(op, tensor(rows, width / 2));
  const bands = Math.min(HALF_WARPS, 2 ** Math.ceil(Math.log2(ceilDiv(rows, 8))));
  return [
    launch("half_narrow", bound, { grid: [rows], threads: ROW_THREADS }),
    op.phase === "decode"
      ? launch(`half_decode_${bands}`, bound, {
          grid: [ceilDiv(outputs, 16), ceilDiv(rows, 8 * bands)],
          threads: 32 * HALF_WARPS,
        })
      : launch("half_prefill", bound, {
          grid: [ceilDiv(rows, LINEAR_TILE), ceilDiv(outputs, LINEAR_TILE)],
          ...TILE_BLOCK,
        }),
  ];
}
