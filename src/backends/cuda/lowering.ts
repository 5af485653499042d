import { z } from "zod";
import { K_TILE, type Op } from "../../graph/ops.ts";
import { MAX_PREFILL_ROWS, type Precision, type Tensor } from "../../graph/tensor.ts";
import { type Lowered, launch, roundUp } from "../launch.ts";
import type { Facts } from "../library.ts";
import type { Lowering, LoweringOptions } from "../lowering.ts";
import { AFFINE_LAYOUT, affineMatmuls } from "./affine.ts";
import { decodeMatmuls } from "./decode.ts";
import { SETTLING } from "./delta-net.ts";
import { foldedInputs, foldedMatmul, foldedRotate, SURVEY } from "./folded.ts";
import { lowerOp } from "./launches.ts";
import { type Gpu, PREFILL_TILES, rotatedBytes, TRIT_PREFILL_TILES } from "./matmuls.ts";
import { narrowedOutputs } from "./narrowed.ts";
import { CUDA_CONSTANTS } from "./params.ts";
import { PERSISTENT_CHECK, withPersistent } from "./persistent.ts";
import { rotate } from "./rotate.ts";
import { sidesOf } from "./side.ts";

const { ROW_THREADS, TILE_ROWS } = CUDA_CONSTANTS;

function lower(ops: readonly Op[], outputs: readonly Tensor[], gpu: Gpu): Lowered[] {
  const [sides, narrowed] = [sidesOf(ops), narrowedOutputs(ops)];
  const done = new Map([...decodeMatmuls(ops, sides, gpu), ...affineMatmuls(ops, narrowed, gpu)]);
  for (const side of sides) done.set(side.rotation, [rotate(side.rotation, gpu, side)]).set(side.op, []);
  const folded = foldedInputs(ops, gpu);
  for (const op of ops) {
    if (op.kind === "rotate" && folded.has(op.out)) done.set(op, [foldedRotate(op, gpu)]);
    if (op.kind === "matmul" && folded.has(op.x)) done.set(op, foldedMatmul(op, gpu));
  }
  const separate = ops.map((op) => ({ op, launches: done.get(op) ?? lowerOp(op, gpu, narrowed) }));
  return withPersistent(separate, sides, outputs, gpu);
}

export function cudaLowering(
  facts: Facts,
  precision: Precision,
  { weights }: LoweringOptions,
  prefillTiles = weights === "trits" ? TRIT_PREFILL_TILES : PREFILL_TILES,
): Lowering {
  const { sharedBytes, clusters, peakBytesPerSecond } = z
    .object({ sharedBytes: z.int(), clusters: z.int(), peakBytesPerSecond: z.int() })
    .parse(facts);
  const gpu: Gpu = {
    smCount: facts.units,
    sharedBytes,
    clusters,
    peakBytesPerSecond,
    hopper: facts.kernels === "sm_90a",
    trits: weights === "trits",
    precision,
    prefillTiles,
  };
  return {
    rowTile: TILE_ROWS,
    inputTile: K_TILE,
    prefillRows: MAX_PREFILL_ROWS,
    settling: SETTLING,
    bucket: (rows, phase) =>
      phase === "prefill" ? roundUp(rows, 64) : rows <= 18 ? rows : roundUp(rows, rows <= 64 ? 8 : 16),
    rotatedBytes: (x) => rotatedBytes(x, gpu),
    repackShape: (rows, inputs) => ({ grid: [inputs / K_TILE, rows / TILE_ROWS], threads: 256 }),
    repackHalves: (bound, rows) => launch("half_repack", bound, { grid: [rows], threads: ROW_THREADS }),
    survey: precision === "fast" ? SURVEY : undefined,
    affine: AFFINE_LAYOUT,
    probeShape: () => ({ grid: [4 * gpu.smCount], threads: 512 }),
    checks: [PERSISTENT_CHECK],
    lower: (ops, outputs = []) => lower(ops, outputs, gpu),
  };
}
