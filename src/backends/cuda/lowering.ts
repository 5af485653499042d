import { z } from "zod";
import { K_TILE, type Op } from "../../graph/ops.ts";
import { MAX_PREFILL_ROWS, type Precision } from "../../graph/tensor.ts";
import { type Launch, type Lowered, launch, roundUp } from "../launch.ts";
import type { Facts } from "../library.ts";
import type { Lowering, LoweringOptions } from "../lowering.ts";
import { foldedInputs, foldedMatmul, foldedRotate, SURVEY } from "./folded.ts";
import { lowerOp } from "./launches.ts";
import {
  type Card,
  type DecodeJob,
  decodeMatmul,
  PREFILL_TILES,
  rotatedBytes,
  sideFits,
  TRIT_PREFILL_TILES,
} from "./matmuls.ts";
import { CUDA_CONSTANTS } from "./params.ts";

const { ROW_THREADS, TILE_ROWS } = CUDA_CONSTANTS;

/** A dense projection that follows a decode matmul, and does not need it, rides in the matmul's launch. */
function decodeJobs(ops: readonly Op[], card: Card): DecodeJob[] {
  return ops.flatMap((op, i) => {
    if (op.kind !== "matmul" || op.x.phase !== "decode") return [];
    const next = ops[i + 1];
    const rides =
      next?.kind === "normProject" &&
      next.x !== op.out &&
      next.x.rows === op.x.rows &&
      next.x.width === op.x.width;
    return [{ op, side: rides && sideFits(next, card) ? next : undefined }];
  });
}

function lower(ops: readonly Op[], card: Card): Lowered[] {
  const jobs = decodeJobs(ops, card);
  const done = new Map<Op, Launch[]>();
  for (const [i, job] of jobs.entries()) {
    done.set(job.op, [decodeMatmul(job, jobs[i + 1], card)]);
    if (job.side) done.set(job.side, []);
  }
  const folded = foldedInputs(ops, card);
  for (const op of ops) {
    if (op.kind === "rotate" && folded.has(op.out)) done.set(op, [foldedRotate(op, card)]);
    if (op.kind === "matmul" && folded.has(op.x)) done.set(op, foldedMatmul(op, card));
  }
  return ops.map((op) => ({ op, launches: done.get(op) ?? lowerOp(op, card) }));
}

export function cudaLowering(
  facts: Facts,
  precision: Precision,
  { weights }: LoweringOptions,
  prefillTiles = weights === "trits" ? TRIT_PREFILL_TILES : PREFILL_TILES,
): Lowering {
  const { sharedBytes } = z.object({ sharedBytes: z.int() }).parse(facts);
  const card: Card = {
    multiprocessors: facts.units,
    sharedBytes,
    hopper: facts.kernels === "sm_90a",
    trits: weights === "trits",
    precision,
    prefillTiles,
  };
  return {
    rowTile: TILE_ROWS,
    inputTile: K_TILE,
    prefillRows: MAX_PREFILL_ROWS,
    bucket: (rows, phase) => (phase === "prefill" ? roundUp(rows, 64) : rows <= 18 ? rows : roundUp(rows, 8)),
    rotatedBytes: (x) => rotatedBytes(x, card),
    repackShape: (rows, inputs) => ({ grid: [inputs / K_TILE, rows / TILE_ROWS], threads: 256 }),
    repackHalves: (bound, rows) => launch("half_repack", bound, { grid: [rows], threads: ROW_THREADS }),
    survey: precision === "fast" ? SURVEY : undefined,
    probeShape: () => ({ grid: [4 * card.multiprocessors], threads: 512 }),
    lower: (ops) => lower(ops, card),
  };
}
