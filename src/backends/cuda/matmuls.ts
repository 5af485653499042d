// Launch shapes for rotations and ternary matmuls, which share the layout of rotated activations.

import { K_TILE, type MatmulOp, type NormProjectOp, type RotateOp } from "../../graph/ops.ts";
import { MAX_DECODE_ROWS, type Precision, precisionOf, type Rotated } from "../../graph/tensor.ts";
import { GROUP } from "../../weights/types.ts";
import { bindMatmul, bindRotate, matmulArguments } from "../arguments.ts";
import { bind, ceilDiv, extended, type Launch, launch, roundUp } from "../launch.ts";
import { CUDA_CONSTANTS, CUDA_PARAMS } from "./params.ts";

const { COLUMN_BYTES, DECODE_MAX_STAGES, DECODE_TILES, DECODE_WARPS } = CUDA_CONSTANTS;
const { PARTIAL_STRIDE, PREFILL_STAGES, RECORD_BYTES, SIDE_OUTPUTS, TILE_ROWS, TRIT_RECORD_BYTES } =
  CUDA_CONSTANTS;

/** Shared memory that a decode matmul leaves to the small kernels that wait beside it. */
const SMALL_KERNEL_SHARED = 28 * 1024;
export const STATIC_SHARED = 1024;
/** An input of this many bytes stays in shared memory even if it is read only once. */
const SMALL_INPUT = 40_000;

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

export interface Card {
  readonly multiprocessors: number;
  /** The most shared memory that one block can have, which is about a multiprocessor's. */
  readonly sharedBytes: number;
  /** Whether the `sm_90a` kernels run. */
  readonly hopper: boolean;
  readonly trits: boolean;
  readonly precision: Precision;
  readonly prefillTiles: readonly PrefillTile[];
}

/** The chunks of K_TILE that hold a row, the last of them padded. */
export function chunksOf(width: number): number {
  return ceilDiv(width, K_TILE);
}

/** A row is one int8 column of the matrix unit's operand, or at `exact` a high and a low one. */
function columnsOf(x: Rotated, { precision, sharedBytes }: Card) {
  const total = roundUp(precisionOf(x, precision) === "exact" ? 2 * x.rows : x.rows, 2);
  const widest = sharedBytes > 160 * 1024 ? 32 : 16;
  const passes = ceilDiv(total, widest);
  return { passes, columns: roundUp(ceilDiv(total, passes), 2) };
}

export function rotatedBytes(x: Rotated, card: Card): number {
  if (x.phase === "prefill") return 2 * x.rows * K_TILE * chunksOf(x.width);
  const { passes, columns } = columnsOf(x, card);
  return passes * columns * COLUMN_BYTES * chunksOf(x.width);
}

export function rotate(op: RotateOp, card: Card): Launch {
  const { rows, width, phase, block } = op.out;
  const bound = extended(bindRotate(op), phase === "decode" ? columnsOf(op.out, card).columns : 0);
  const form = `${op.prologue.kind}_${block}`;
  if (phase === "prefill") {
    // The warps of a Hadamard block that spans chunks exchange their results, and so go round together.
    const warps = block > K_TILE ? block / K_TILE : Math.min(chunksOf(width), 6);
    return launch(`rotate_prefill_${form}`, bound, { grid: [rows], threads: 32 * warps });
  }
  return launch(`rotate_${precisionOf(op.out, card.precision)}_${form}`, bound, {
    grid: [chunksOf(width), rows],
    threads: 256,
  });
}

/** A decode matmul, with the dense projection that rides in its launch. */
export interface DecodeJob {
  readonly op: MatmulOp;
  readonly side: NormProjectOp | undefined;
}

function sideBytes(rows: number, width: number): number {
  return 4 * (SIDE_OUTPUTS + 1) * (width + rows * chunksOf(width));
}

/** Whether it can ride in a matmul's launch. It rounds differently there, so the row count has no say. */
export function sideFits({ x, out }: NormProjectOp, card: Card): boolean {
  const fewBlocks = 4 * ceilDiv(out.width, SIDE_OUTPUTS) <= card.multiprocessors;
  return fewBlocks && sideBytes(MAX_DECODE_ROWS, x.width) + STATIC_SHARED <= card.sharedBytes;
}

function blocksOf({ side }: DecodeJob, { multiprocessors }: Card) {
  const sideBlocks = side ? ceilDiv(side.out.width, SIDE_OUTPUTS) : 0;
  return { sideBlocks, blocks: multiprocessors - sideBlocks };
}

/**
 * Dynamic shared memory that lets no two blocks of a launch share a multiprocessor. Blocks that start early
 * go wherever there is room at that moment, and a launch takes as long as its most crowded multiprocessor.
 */
export function aloneBytes(card: Card): number {
  return roundUp(card.sharedBytes / 2 + 512, 1024);
}

/**
 * How a matmul asks for memory, as measured on an H100. `earlyStages` are asked for before the input exists, and
 * `prefetchedRecords` are each block's of the next matmul. Wide matmuls are not bound by memory, and get their
 * input sooner behind fewer weights.
 */
function paceOf(columns: number) {
  if (columns > 8) return { stages: 6, earlyStages: 2, inputParts: 2, prefetchedRecords: 21 };
  return {
    stages: columns > 2 ? 6 : DECODE_MAX_STAGES,
    earlyStages: 6,
    inputParts: 1,
    prefetchedRecords: 54,
  };
}

/** One block on every multiprocessor. It ends by prefetching the first weights of `next`. */
export function decodeMatmul(job: DecodeJob, next: DecodeJob | undefined, card: Card): Launch {
  const { op, side } = job;
  const { passes, columns } = columnsOf(op.x, card);
  const precision = precisionOf(op.x, card.precision);
  const passRows = precision === "exact" ? columns / 2 : columns;
  const chunks = chunksOf(op.x.width);
  const weightBytes = DECODE_TILES * (card.trits ? TRIT_RECORD_BYTES : RECORD_BYTES);
  const inputBytes = columns * COLUMN_BYTES;
  const partialBytes = 4 * (K_TILE / GROUP) * passRows * PARTIAL_STRIDE;

  const room = card.sharedBytes - (columns <= 16 ? SMALL_KERNEL_SHARED : STATIC_SHARED) - partialBytes;
  const pace = paceOf(columns);
  const streamedStages = Math.min(Math.floor(room / (weightBytes + inputBytes)), pace.stages);
  const resident =
    (chunks <= streamedStages + 1 || chunks * inputBytes <= SMALL_INPUT) &&
    room - chunks * inputBytes >= 2 * weightBytes;
  const stages = resident
    ? Math.min(Math.floor((room - chunks * inputBytes) / weightBytes), pace.stages)
    : streamedStages;
  const sharedBytes = stages * weightBytes + (resident ? chunks : stages) * inputBytes + partialBytes;

  const { blocks, sideBlocks } = blocksOf(job, card);
  const bound = bind(CUDA_PARAMS.DecodeMatmul, {
    ...matmulArguments(op),
    sideX: side?.x,
    sideGain: side?.norm.gain,
    sideWeights: side?.weights,
    sideOut: side?.out,
    columns,
    stages,
    inputParts: resident ? Math.min(pace.inputParts, chunks) : 0,
    earlyStages: Math.min(pace.earlyStages, stages, resident ? stages : chunks),
    prefetchedRecords: pace.prefetchedRecords,
    nextWeights: next?.op.matrix.buffer,
    nextBlocks: next ? blocksOf(next, card).blocks : 1,
    nextTiles: ceilDiv(next?.op.matrix.outputs ?? 0, TILE_ROWS),
    nextChunks: chunksOf(next?.op.matrix.inputs ?? 0),
    sideBlocks,
    sideInputs: op.x.width,
    sideOutputs: side?.out.width ?? 0,
    sideEpsilon: side?.norm.epsilon ?? 0,
  });
  const width = op.x.rows === 1 && precision === "fast" && !card.trits ? "single" : ceilDiv(columns, 8);
  return launch(`matmul_decode_${card.trits ? "trits_" : ""}${precision}_${width}`, bound, {
    grid: [blocks + sideBlocks, passes],
    threads: 32 * DECODE_WARPS,
    sharedBytes: Math.max(sharedBytes, aloneBytes(card), side ? sideBytes(op.x.rows, op.x.width) : 0),
  });
}

/** Takes the tile that leaves the least of the card idle in the last wave. All tiles give the same bits. */
export function prefillMatmul(op: MatmulOp, card: Card): Launch {
  const options = card.prefillTiles
    .map(({ groups, tokens, cost }) => {
      const grid = [ceilDiv(op.x.rows, tokens), ceilDiv(op.matrix.outputs, 64 * groups)] as const;
      const time = ceilDiv(grid[0] * grid[1], card.multiprocessors) * groups * tokens * cost;
      return { groups, tokens, grid, time, sharedBytes: PREFILL_STAGES * tokens * 2 * GROUP + 1024 };
    })
    .filter(({ sharedBytes }) => sharedBytes + STATIC_SHARED <= card.sharedBytes);
  const { groups, tokens, grid, sharedBytes } = options.reduce((a, b) => (b.time < a.time ? b : a));
  return launch(`matmul_prefill_${card.trits ? "trits_" : ""}${groups}x${tokens}`, bindMatmul(op), {
    grid,
    threads: 128 * groups,
    sharedBytes,
  });
}
