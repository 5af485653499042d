// The layout of rotated activations, and launch shapes for the F16 prefill matmul.

import { K_TILE, type MatmulOp } from "../../graph/ops.ts";
import { type Precision, precisionOf, type Rotated } from "../../graph/tensor.ts";
import { GROUP } from "../../weights/types.ts";
import { bindMatmul } from "../arguments.ts";
import { ceilDiv, type Launch, launch, roundUp } from "../launch.ts";
import { CUDA_CONSTANTS } from "./params.ts";

const { COLUMN_BYTES, GROUPED_OPERANDS, PREFILL_STAGES, SQUARES_BYTES } = CUDA_CONSTANTS;

export const STATIC_SHARED = 1024;

export interface PrefillTile {
  /** Warp groups, each with 64 rows of weights. */
  readonly groups: number;
  readonly tokens: number;
  /** Time for a unit of work, relative to the best tile. */
  readonly cost: number;
}

export const PREFILL_TILES: readonly PrefillTile[] = [
  { groups: 4, tokens: 128, cost: 1 },
  { groups: 3, tokens: 128, cost: 1.02 },
  { groups: 4, tokens: 88, cost: 1.05 },
  { groups: 2, tokens: 64, cost: 1.4 },
  { groups: 1, tokens: 64, cost: 2.2 },
];

/** Five-trit weights have kernels for only two of them. */
export const TRIT_PREFILL_TILES = [PREFILL_TILES[1], PREFILL_TILES[4]];

export interface Gpu {
  readonly smCount: number;
  /** The most shared memory that one block can have, which is about an SM's. */
  readonly sharedBytes: number;
  /** How many clusters of CLUSTER_BLOCKS run at once, with an SM for each block. */
  readonly clusters: number;
  /** Whether the `sm_90a` kernels run. */
  readonly hopper: boolean;
  /** Of its memory, by the clock and the bus. */
  readonly peakBytesPerSecond: number;
  readonly trits: boolean;
  readonly precision: Precision;
  readonly prefillTiles: readonly PrefillTile[];
}

/** The chunks of K_TILE that hold a row, the last of them padded. */
export function chunksOf(width: number): number {
  return ceilDiv(width, K_TILE);
}

/** How decode activations are divided. cuda/layout.cuh has their layout. */
export interface Columns {
  readonly passes: number;
  /** Of one pass. A row is one int8 column of the tensor core's operand, or at `exact` a high and a low one. */
  readonly columns: number;
  readonly passRows: number;
  readonly chunkBytes: number;
  /** Whether the kernel for a lone column multiplies them, or warp groups do. */
  readonly single: boolean;
  readonly grouped: boolean;
}

export function columnsOf(x: Rotated, { precision, sharedBytes, hopper, trits }: Gpu): Columns {
  const exact = precisionOf(x, precision) === "exact";
  const total = exact ? 2 * x.rows : x.rows;
  const passes = ceilDiv(total, sharedBytes > 160 * 1024 ? 32 : 16);
  const needed = ceilDiv(total, passes);
  const grouped = hopper && ceilDiv(needed, 8) >= GROUPED_OPERANDS;
  const columns = roundUp(needed, grouped ? 8 : 2);
  const chunkBytes = columns % 8 ? columns * COLUMN_BYTES : (columns + 1) * K_TILE;
  return {
    passes,
    columns,
    passRows: exact ? columns / 2 : columns,
    chunkBytes,
    single: total === 1 && !trits,
    grouped,
  };
}

export function rotatedBytes(x: Rotated, gpu: Gpu): number {
  if (x.phase === "prefill") return 2 * x.rows * K_TILE * chunksOf(x.width);
  const { passes, chunkBytes } = columnsOf(x, gpu);
  return (SQUARES_BYTES + passes * chunkBytes) * chunksOf(x.width);
}

/**
 * Dynamic shared memory that lets at most `blocks` of a launch share an SM. Blocks that start early
 * go wherever there is room at that moment, and a launch takes as long as its most crowded SM.
 */
export function aloneBytes(gpu: Gpu, blocks = 1): number {
  return roundUp(gpu.sharedBytes / (blocks + 1) + 512, 1024);
}

/** Takes the tile that leaves the least of the GPU idle in the last wave. All tiles give the same bits. */
export function prefillMatmul(op: MatmulOp, gpu: Gpu): Launch {
  const options = gpu.prefillTiles
    .map(({ groups, tokens, cost }) => {
      const grid = [ceilDiv(op.x.rows, tokens), ceilDiv(op.matrix.outputs, 64 * groups)] as const;
      const time = ceilDiv(grid[0] * grid[1], gpu.smCount) * groups * tokens * cost;
      return { groups, tokens, grid, time, sharedBytes: PREFILL_STAGES * tokens * 2 * GROUP + 1024 };
    })
    .filter(({ sharedBytes }) => sharedBytes + STATIC_SHARED <= gpu.sharedBytes);
  const { groups, tokens, grid, sharedBytes } = options.reduce((a, b) => (b.time < a.time ? b : a));
  return launch(`matmul_prefill_${gpu.trits ? "trits_" : ""}${groups}x${tokens}`, bindMatmul(op), {
    grid,
    threads: 128 * groups,
    sharedBytes,
  });
}
