// Launch shapes for the drafters' matrices of 4 and 8 bits, whose layout is in cuda/matmul/affine_record.cuh.

import type { DenseMatmulOp } from "../../graph/draft-ops.ts";
import type { Op } from "../../graph/ops.ts";
import { AFFINE_GROUP } from "../../weights/types.ts";
import { denseMatmulArguments } from "../arguments.ts";
import { bind, ceilDiv, type Launch, launch, roundUp } from "../launch.ts";
import type { AffineLayout } from "../lowering.ts";
import { aloneBytes, type Gpu, STATIC_SHARED } from "./matmuls.ts";
import { isAffine, type Narrowed, narrowedTensor } from "./narrowed.ts";
import { CUDA_CONSTANTS, CUDA_PARAMS } from "./params.ts";
import { type Demand, type Job, jobsOf, planPrefetch, waitFor } from "./prefetch.ts";

const { AFFINE_RECORD_BYTES_4, AFFINE_RECORD_BYTES_8, AFFINE_STAGES, AFFINE_WARPS, TILE_ROWS } =
  CUDA_CONSTANTS;

const recordBytes = (bits: number): number => (bits === 4 ? AFFINE_RECORD_BYTES_4 : AFFINE_RECORD_BYTES_8);
const slicesOf = ({ inputs, bits }: { inputs: number; bits: number }): number => ceilDiv(inputs * bits, 1024);

export const AFFINE_LAYOUT: AffineLayout = {
  bytes: (matrix) => ceilDiv(matrix.outputs, TILE_ROWS) * slicesOf(matrix) * recordBytes(matrix.bits),
  repack({ data, scaleBias, outputs, inputs, gateUp, bits }, to) {
    const flags = { gateUp: Number(gateUp), fromBrains: Number(bits === 16) };
    const bound = bind(CUDA_PARAMS.AffineRepack, {
      data,
      scaleBias,
      records: to.data,
      outputs,
      inputs,
      ...flags,
    });
    const grid = [ceilDiv(outputs * inputs, 256 * AFFINE_GROUP)] as const;
    return launch(`affine_repack_${to.bits}`, bound, { grid, threads: 256 });
  },
};

/** The least and the most bytes of the next matmul that are prefetched. */
const LEAD = [8e6, 20e6] as const;

interface AffineShape extends Demand {
  /** Eights of rows in a pass. */
  readonly operands: number;
  readonly blocks: number;
  readonly tiles: number;
  readonly sharedBytes: number;
}

/** Every block reads all of its rows of x, so there are as few as fill whole waves. */
function shapeOf(
  { op, between }: Job<DenseMatmulOp>,
  next: Job<DenseMatmulOp> | undefined,
  gpu: Gpu,
): AffineShape {
  const { matrix, x } = op;
  const operands = x.rows > 8 ? 2 : 1;
  const ringBytes = AFFINE_WARPS * AFFINE_STAGES * recordBytes(matrix.bits);
  const tileBytes = 4 * AFFINE_WARPS * TILE_ROWS * 8 * operands;
  const mostTiles = Math.floor((gpu.sharedBytes - STATIC_SHARED - ringBytes) / tileBytes);
  const [tiles, passes] = [ceilDiv(matrix.outputs, TILE_ROWS), ceilDiv(x.rows, 8 * operands)];
  const wave = Math.max(1, Math.floor(gpu.smCount / passes));
  const tilesEach = ceilDiv(tiles, roundUp(ceilDiv(tiles, mostTiles), wave));
  const [blocks, bytes] = [ceilDiv(tiles, tilesEach), AFFINE_LAYOUT.bytes(matrix)];
  // A ternary matmul between the two would push the lead out of the cache.
  const leads = next?.between.every(({ kind }) => kind !== "matmul");
  return {
    ...{ operands, passes, blocks, tiles, bytes },
    sharedBytes: Math.max(ringBytes + tilesEach * tileBytes, gpu.hopper ? aloneBytes(gpu) : 0),
    earlyBytes: Math.min(bytes, blocks * ringBytes),
    microseconds: 2.5 + waitFor(between, x.rows) + bytes / 4e6,
    lead: leads ? LEAD : [0, 0],
  };
}

/** The launches of a program's matmuls of 4 and 8 bits. */
export function affineMatmuls(ops: readonly Op[], narrowed: Narrowed, gpu: Gpu): Map<Op, Launch[]> {
  const jobs = jobsOf(ops, isAffine);
  const shapes = jobs.map((job, i) => shapeOf(job, jobs[i + 1], gpu));
  const plan = planPrefetch(shapes, gpu);
  const launches = new Map<Op, Launch[]>();
  for (const [i, { op }] of jobs.entries()) {
    const { operands, passes, blocks, sharedBytes } = shapes[i];
    const [{ matrix }, next] = [(jobs[i + 1] ?? jobs[i]).op, shapes[i + 1] ?? shapes[i]];
    const bound = bind(CUDA_PARAMS.AffineMatmul, {
      ...denseMatmulArguments(op),
      ...plan[i],
      narrowed: narrowed.get(op.x) ?? narrowedTensor(op.x),
      narrowedOut: narrowed.get(op.out),
      narrows: Number(narrowed.has(op.out)),
      nextWeights: matrix.data,
      nextTiles: next.tiles,
      // The kernel counts the next matrix's records as if they were of its own size.
      nextChunks: Math.floor((slicesOf(matrix) * recordBytes(matrix.bits)) / recordBytes(op.matrix.bits)),
      nextBlocks: next.blocks,
    });
    const narrow = launch("affine_narrow", bound, {
      grid: [ceilDiv(op.x.width, 1024), op.x.rows],
      threads: 256,
    });
    const multiply = launch(`affine_matmul_${op.matrix.bits}_${operands}`, bound, {
      grid: [passes, blocks],
      threads: 32 * (AFFINE_WARPS + 1),
      sharedBytes,
    });
    launches.set(op, narrowed.has(op.x) ? [multiply] : [narrow, multiply]);
  }
  return launches;
}
