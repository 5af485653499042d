// Launch shapes for the matmuls of BF16 and F16 models.

import { tensor } from "../../graph/graph.ts";
import { HALF_TILE, type HalfMatmulOp } from "../../graph/half-ops.ts";
import type { Precision } from "../../graph/tensor.ts";
import { bindHalfMatmul } from "../arguments.ts";
import { type Bound, ceilDiv, type Launch, launch, roundUp } from "../launch.ts";
import { CPU_CONSTANTS } from "./constants.ts";

const { HALF_BLOCK_ROWS, HALF_TASK_ROWS } = CPU_CONSTANTS;

/** A row as F32, and again in 16 bits. */
const SCRATCH_BYTES_AN_INPUT = 6;
/** Less work than this, in activations, takes less time than handing it to another thread. */
const NARROW_VALUES = 8192;
/** What a task multiplies, in weights times rows, where there is enough for several on each thread. */
const TASK_WORK = 4 * 2 ** 20;
/** The rows below which reading the weights takes longer than multiplying them. */
const BOUND_ROWS = 6;

export function repackHalves(bound: Bound, rows: number, inputs: number, precision: Precision): Launch {
  const shape = { grid: [rows / HALF_TILE], sharedBytes: SCRATCH_BYTES_AN_INPUT * inputs } as const;
  return launch(`half_repack_${precision}`, bound, shape);
}

export function halfMatmul(op: HalfMatmulOp, precision: Precision, threads: number): Launch[] {
  const { rows } = op.x;
  const { outputs, inputs } = op.matrix;
  const bound = bindHalfMatmul(op, tensor(roundUp(rows, HALF_BLOCK_ROWS), inputs));
  const work = outputs * inputs * Math.min(Math.max(rows, BOUND_ROWS), HALF_TASK_ROWS);
  const across = Math.min(ceilDiv(outputs, HALF_TILE), roundUp(ceilDiv(work, TASK_WORK), threads));
  return [
    launch(`half_narrow_${precision}`, bound, {
      grid: [Math.min(rows, ceilDiv(rows * inputs, NARROW_VALUES))],
      sharedBytes: SCRATCH_BYTES_AN_INPUT * inputs,
    }),
    launch(`half_matmul_${precision}`, bound, { grid: [across, ceilDiv(rows, HALF_TASK_ROWS)] }),
  ];
}
