// Launch shapes for the rotations.

import { K_TILE, type RotateOp } from "../../graph/ops.ts";
import { precisionOf } from "../../graph/tensor.ts";
import { bindRotate } from "../arguments.ts";
import { ceilDiv, extended, type Launch, launch, withBuffers } from "../launch.ts";
import { aloneBytes, chunksOf, columnsOf, type Gpu } from "./matmuls.ts";
import { CUDA_CONSTANTS } from "./params.ts";
import type { Side } from "./side.ts";

const { SIDE_OUTPUTS, SIDE_ROWS } = CUDA_CONSTANTS;

/** The most rows that a block of a decode rotation takes in turn. */
const MAX_ROTATED_ROWS = 3;
/** From so many rows, a decode rotation's work counts for more than its latency. */
const WIDE_ROTATION_ROWS = 33;
/** The blocks of such a rotation that an SM has registers for. */
const WIDE_BLOCKS = 4;

function prefillRotate(op: RotateOp): Launch {
  const { rows, width, block } = op.out;
  // The warps of a Hadamard block that spans chunks exchange their results, and so go round together.
  const warps = block > K_TILE ? block / K_TILE : Math.min(chunksOf(width), 6);
  const kernel = `rotate_prefill_${op.prologue.kind}_${block}`;
  return launch(kernel, withBuffers(bindRotate(op), undefined, undefined), {
    grid: [rows],
    threads: 32 * warps,
  });
}

export function rotate(op: RotateOp, gpu: Gpu, side?: Side): Launch {
  const { rows, width, phase, block } = op.out;
  if (phase === "prefill") return prefillRotate(op);
  const [chunks, { columns }] = [chunksOf(width), columnsOf(op.out, gpu)];
  const wide = rows >= WIDE_ROTATION_ROWS && block > 1 && block <= K_TILE;
  const threads = wide ? 128 : 256;

  const sideOutputs = side?.op.out.width ?? 0;
  const sideRows = wide ? 6 * SIDE_ROWS : SIDE_ROWS;
  const sideBlocks = (256 / threads) * ceilDiv(sideOutputs, SIDE_OUTPUTS) * ceilDiv(rows, sideRows);
  // Blocks that cannot wait beside the matmul before them start late, and hold up the matmul after them.
  const beside = Math.floor((gpu.smCount * (columns <= 8 ? 2 : 1)) / chunks);
  const turns = ceilDiv(rows, Math.max(1, beside - sideBlocks));
  const rowBlocks = ceilDiv(rows, wide ? 4 : gpu.hopper && turns <= MAX_ROTATED_ROWS ? turns : 1);

  const buffers = withBuffers(bindRotate(op), side?.op.weights, side?.partials);
  const bound = extended(buffers, columns, rowBlocks, sideOutputs, sideRows);
  const kernel = `rotate_${wide ? "wide_" : ""}${precisionOf(op.out, gpu.precision)}_${op.prologue.kind}_${block}`;
  // Blocks would otherwise crowd on the SMs that the matmul before them leaves first, and take twice as long.
  const each = ceilDiv(chunks * (rowBlocks + sideBlocks), gpu.smCount);
  const sharedBytes = wide && gpu.hopper && each < WIDE_BLOCKS ? aloneBytes(gpu, each) : 0;
  return launch(kernel, bound, { grid: [chunks, rowBlocks + sideBlocks], threads, sharedBytes });
}
