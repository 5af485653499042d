// Launch shapes for the ternary matmuls of a decode step.

import type { MatmulOp, Op } from "../../graph/ops.ts";
import { precisionOf } from "../../graph/tensor.ts";
import { matmulArguments } from "../arguments.ts";
import { bind, ceilDiv, type Launch, launch } from "../launch.ts";
import { aloneBytes, type Columns, chunksOf, columnsOf, type Gpu, STATIC_SHARED } from "./matmuls.ts";
import { CUDA_CONSTANTS, CUDA_PARAMS } from "./params.ts";
import { type Demand, type Job, jobsOf, planPrefetch, waitFor } from "./prefetch.ts";
import { type Side, sideSums } from "./side.ts";
import { wideMatmul } from "./wide.ts";

const { DECODE_MAX_STAGES, DECODE_TILES, PARTIAL_PADDING, TILE_ROWS } = CUDA_CONSTANTS;
const { RECORD_BYTES, TRIT_RECORD_BYTES } = CUDA_CONSTANTS;

/** An input of this many bytes stays in shared memory even if it is read only once. */
const SMALL_INPUT = 40_000;
/** The least lead covers a ring's first stages. Wide matmuls are not bound by memory, and need less. */
const NARROW_LEAD = [8e6, 20e6] as const;
const WIDE_LEAD = [0, 14e6] as const;
/** What the kernel may skip to align its activations, and then its weights. */
const ALIGNMENT_BYTES = 1024 + 128;
/** As `Warps` and `WarpGroups` in cuda/matmul/matmul_decode.cu have them. The four helpers are among the warps. */
const WORKERS = {
  warps: { setTiles: DECODE_TILES, parts: 8, warps: 12 },
  groups: { setTiles: 4, parts: 4, warps: 20 },
};

/** How a job is divided, and what its blocks keep in shared memory. */
interface DecodeShape extends Columns, Demand {
  readonly warps: number;
  readonly blocks: number;
  readonly tiles: number;
  readonly chunks: number;
  readonly stages: number;
  readonly earlyStages: number;
  readonly inputParts: number;
  readonly sharedBytes: number;
}

function isDecodeMatmul(op: Op): op is MatmulOp {
  return op.kind === "matmul" && op.x.phase === "decode";
}

/** Shared memory that a matmul leaves to what waits beside it: a rotation, and with few columns the delta net. */
function sparedBytes(columns: number, { hopper }: Gpu): number {
  return !hopper ? STATIC_SHARED : 1024 * (columns <= 8 ? 28 : columns <= 16 ? 16 : 7);
}

function shapeOf({ op, between }: Job<MatmulOp>, gpu: Gpu): DecodeShape {
  const layout = columnsOf(op.x, gpu);
  const { passes, columns, passRows, chunkBytes } = layout;
  const { setTiles, parts, warps } = layout.grouped ? WORKERS.groups : WORKERS.warps;
  const [tiles, chunks] = [ceilDiv(op.matrix.outputs, TILE_ROWS), chunksOf(op.x.width)];
  const recordBytes = gpu.trits ? TRIT_RECORD_BYTES : RECORD_BYTES;
  const weightBytes = setTiles * recordBytes;
  const fixedBytes = 4 * parts * passRows * (setTiles * TILE_ROWS + PARTIAL_PADDING) + ALIGNMENT_BYTES;

  const room = gpu.sharedBytes - sparedBytes(columns, gpu) - fixedBytes;
  const stagesIn = (bytes: number, each: number): number =>
    Math.min(Math.floor(bytes / each), DECODE_MAX_STAGES);
  const streamedStages = stagesIn(room, weightBytes + chunkBytes);
  const residentStages = stagesIn(room - chunks * chunkBytes, weightBytes);
  // Copying the input again for each set costs less than a shorter ring does.
  const resident =
    (chunks <= streamedStages + 1 || chunks * chunkBytes <= SMALL_INPUT) &&
    residentStages >= Math.max(2, streamedStages);
  const stages = resident ? residentStages : streamedStages;
  // These are asked for before the input exists. Behind more, the input comes later.
  const earlyStages = Math.min(columns > 16 ? 2 : 3, stages, resident ? stages : chunks);

  // Passes run side by side over the same tiles, so that memory is read once for all of them.
  const blocks = Math.max(1, Math.floor(gpu.smCount / passes));
  const steps = ceilDiv(tiles, blocks * setTiles) * chunks;
  return {
    ...layout,
    ...{ warps, blocks, tiles, chunks, stages, earlyStages },
    inputParts: resident ? Math.min(columns > 8 ? 2 : 1, chunks) : 0,
    sharedBytes: stages * weightBytes + (resident ? chunks : stages) * chunkBytes + fixedBytes,
    bytes: tiles * chunks * recordBytes,
    earlyBytes:
      Math.min(earlyStages * blocks * setTiles, tiles * Math.min(earlyStages, chunks)) * recordBytes,
    microseconds: 1.5 + waitFor(between, op.x.rows) + steps * (0.3 + 0.003 * columns),
    lead: columns > 16 ? WIDE_LEAD : NARROW_LEAD,
  };
}

/** The launches of a program's decode matmuls, each with one block on every SM. */
export function decodeMatmuls(ops: readonly Op[], sides: readonly Side[], gpu: Gpu): Map<Op, Launch[]> {
  const jobs = jobsOf(ops, isDecodeMatmul);
  const normedInputs = new Set(
    ops.flatMap((op) => (op.kind === "rotate" && op.prologue.kind === "norm" ? [op.out] : [])),
  );
  const shapes = jobs.map((job) => shapeOf(job, gpu));
  const plan = planPrefetch(shapes, gpu);
  const launches = new Map<Op, Launch[]>();
  for (const [i, { op }] of jobs.entries()) {
    const [shape, next] = [shapes[i], shapes[i + 1] ?? shapes[i]];
    const common = {
      ...matmulArguments(op),
      ...sideSums(sides.find(({ matmul }) => matmul === op)),
      normed: Number(normedInputs.has(op.x)),
      nextWeights: jobs[i + 1]?.op.matrix.buffer,
      nextTiles: next.tiles,
      nextChunks: next.chunks,
    };
    const bound = bind(CUDA_PARAMS.DecodeMatmul, { ...shape, ...common, ...plan[i] });
    const width = shape.single ? "single" : ceilDiv(shape.columns, 8);
    const kernel = `matmul_decode_${gpu.trits ? "trits_" : ""}${precisionOf(op.x, gpu.precision)}_${width}`;
    const inPasses = launch(kernel, bound, {
      grid: [shape.blocks, shape.passes],
      threads: 32 * shape.warps,
      sharedBytes: Math.max(shape.sharedBytes, aloneBytes(gpu)),
    });
    launches.set(op, [wideMatmul(op, jobs[i + 1], common, gpu) ?? inPasses]);
  }
  return launches;
}
