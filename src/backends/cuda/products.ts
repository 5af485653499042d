// Launch shapes for rotations and ternary products, which share the layout of rotated activations.

import { GROUP } from "../../checkpoint/types.ts";
import { HADAMARD_BLOCK, type NormProjectOp, type ProductOp, type RotateOp } from "../../graph/ops.ts";
import type { Precision, Rotated } from "../../graph/tensor.ts";
import { bindProduct, bindRotate, productArguments } from "../arguments.ts";
import { bind, ceilDiv, type Launch, launch, roundUp } from "../launch.ts";
import { CUDA_CONSTANTS, CUDA_PARAMS } from "./params.ts";

const { COLUMN_BYTES, DECODE_MAX_STAGES, DECODE_TILES, DECODE_WARPS } = CUDA_CONSTANTS;
const { PARTIAL_STRIDE, PREFILL_STAGES, RECORD_BYTES } = CUDA_CONSTANTS;

/** Shared memory that two decode products leave to the small kernels between them. */
const SMALL_KERNEL_SHARED = 28 * 1024;
const STATIC_SHARED = 1024;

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
  { groups: 5, tokens: 64, cost: 1.1 },
  { groups: 2, tokens: 64, cost: 1.4 },
];

export interface Card {
  readonly multiprocessors: number;
  /** The most shared memory that one block can have, which is about a multiprocessor's. */
  readonly sharedBytes: number;
  readonly precision: Precision;
  readonly prefillTiles: readonly PrefillTile[];
}

/** A row is one int8 column of the matrix unit's operand, or at `exact` a high and a low one. */
function columnsOf(rows: number, { precision, sharedBytes }: Card) {
  const total = roundUp(precision === "exact" ? 2 * rows : rows, 2);
  const widest = sharedBytes > 160 * 1024 ? 32 : 16;
  const passes = ceilDiv(total, widest);
  return { passes, columns: roundUp(ceilDiv(total, passes), 2) };
}

export function rotatedBytes({ rows, width, phase }: Rotated, card: Card): number {
  if (phase === "prefill") return 2 * rows * width;
  const { passes, columns } = columnsOf(rows, card);
  return (passes * columns * COLUMN_BYTES * width) / HADAMARD_BLOCK;
}

export function rotate(op: RotateOp, card: Card): Launch {
  const { rows, width, phase } = op.out;
  const { bindings, scalars } = bindRotate(op);
  const bound = { bindings, scalars: [...scalars, phase === "decode" ? columnsOf(rows, card).columns : 0] };
  if (phase === "prefill") {
    const warps = Math.min(width / HADAMARD_BLOCK, 6);
    return launch("rotate_prefill", bound, { grid: [rows], threads: 32 * warps });
  }
  return launch(`rotate_${card.precision}`, bound, { grid: [width / HADAMARD_BLOCK, rows], threads: 256 });
}

/**
 * One block on every multiprocessor, with just under half its shared memory, so that the next product's
 * block fits beside it and fills its ring early. Wide passes need all of the memory instead.
 */
export function decodeProduct(op: ProductOp, side: NormProjectOp | undefined, card: Card): Launch {
  const { passes, columns } = columnsOf(op.x.rows, card);
  const passRows = card.precision === "exact" ? columns / 2 : columns;
  const chunks = op.x.width / HADAMARD_BLOCK;
  const weightBytes = DECODE_TILES * RECORD_BYTES;
  const inputBytes = columns * COLUMN_BYTES;
  const partialBytes = 4 * DECODE_WARPS * passRows * PARTIAL_STRIDE;

  const half = (card.sharedBytes - SMALL_KERNEL_SHARED) / 2;
  const roomy = half - partialBytes >= 3 * (weightBytes + inputBytes) && columns <= 8;
  const room = (roomy ? half : card.sharedBytes) - STATIC_SHARED - partialBytes;
  const streamedStages = Math.floor(room / (weightBytes + inputBytes));
  const residentStages = Math.floor((room - chunks * inputBytes) / weightBytes);
  const resident = residentStages >= Math.min(streamedStages, 3) && chunks <= streamedStages + 2;
  const stages = Math.min(resident ? residentStages : streamedStages, DECODE_MAX_STAGES);

  const sideBlocks = side
    ? Math.min(ceilDiv(side.out.width, DECODE_WARPS), card.multiprocessors >> 3 || 1)
    : 0;
  const bound = bind(CUDA_PARAMS.DecodeProduct, {
    ...productArguments(op),
    sideX: side?.x,
    sideGain: side?.norm.gain,
    sideWeights: side?.weights,
    sideOut: side?.out,
    columns,
    stages,
    resident: Number(resident),
    sideBlocks,
    sideOutputs: side?.out.width ?? 0,
    sideEpsilon: side?.norm.epsilon ?? 0,
  });
  return launch(`product_decode_${card.precision}_${ceilDiv(columns, 8)}`, bound, {
    grid: [Math.max(card.multiprocessors, sideBlocks + 1), passes],
    threads: 32 * (DECODE_WARPS + 1),
    sharedBytes: stages * weightBytes + (resident ? chunks : stages) * inputBytes + partialBytes,
  });
}

/** Takes the tile that leaves the least of the card idle in the last wave. All tiles give the same bits. */
export function prefillProduct(op: ProductOp, card: Card): Launch {
  const options = card.prefillTiles
    .map(({ groups, tokens, cost }) => {
      const grid = [ceilDiv(op.x.rows, tokens), ceilDiv(op.matrix.outputs, 64 * groups)] as const;
      const time = ceilDiv(grid[0] * grid[1], card.multiprocessors) * groups * tokens * cost;
      return { groups, tokens, grid, time, sharedBytes: PREFILL_STAGES * tokens * 2 * GROUP + 1024 };
    })
    .filter(({ sharedBytes }) => sharedBytes + STATIC_SHARED <= card.sharedBytes);
  const { groups, tokens, grid, sharedBytes } = options.reduce((a, b) => (b.time < a.time ? b : a));
  return launch(`product_prefill_${groups}x${tokens}`, bindProduct(op), {
    grid,
    threads: 128 * groups,
    sharedBytes,
  });
}
