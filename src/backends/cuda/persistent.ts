// One launch for the four matmuls between two mixers, when one row is decoded (cuda/persistent/persistent.cu).

import { layerCase } from "../../graph/conformance/layers.ts";
import { tensor } from "../../graph/graph.ts";
import { K_TILE, type MatmulOp, type Norm, type Op, type RotateOp } from "../../graph/ops.ts";
import type { Tensor } from "../../graph/tensor.ts";
import { ternaryBytes } from "../../graph/traffic.ts";
import { GROUP } from "../../weights/types.ts";
import { type Binding, type Bound, bind, ceilDiv, type Lowered, launch } from "../launch.ts";
import { type Gpu, STATIC_SHARED } from "./matmuls.ts";
import { CUDA_CONSTANTS, CUDA_PARAMS } from "./params.ts";
import type { Side } from "./side.ts";

const { DELTA_TEAM_BYTES, RECORD_BYTES, TILE_ROWS } = CUDA_CONSTANTS;
const { PERSISTENT_MAX_CHUNKS, PERSISTENT_MAX_STAGES, PERSISTENT_MIN_STAGES, PERSISTENT_STAGE_RECORDS } =
  CUDA_CONSTANTS;
const { PERSISTENT_HEADER, PERSISTENT_INPUT_BYTES, PERSISTENT_STATIC_BYTES, PERSISTENT_THREADS } =
  CUDA_CONSTANTS;

const STAGE_BYTES = PERSISTENT_STAGE_RECORDS * RECORD_BYTES;
/** What a block leaves to the delta net that waits beside it. */
const SPARED_BYTES = DELTA_TEAM_BYTES + 2 * STATIC_SHARED;

/**
 * The least time that an MLP's weights take to read. On an H100 the 27B's take 21 µs, and it gains 6%. The 2B's take 3 µs,
 * which leaves no waiting to hide, and it would lose 5%.
 */
const LEAST_SECONDS = 12e-6;

export const PERSISTENT_CHECK = layerCase({
  mixed: 6144,
  hidden: 5120,
  inner: 17408,
  side: 96,
  outputs: 512,
});

type NormedRotation = RotateOp & { readonly prologue: { readonly norm: Norm } };

/** A mixer's output projection, the MLP, and the next input projection or the head. */
type Run = readonly [MatmulOp, NormedRotation, MatmulOp, RotateOp, MatmulOp, NormedRotation, MatmulOp];
const RUN_KINDS = "matmul norm matmul none matmul norm matmul".split(" ");

function isRun(ops: readonly Op[]): ops is Run {
  const kinds = ops.map((op) => (op.kind === "rotate" ? op.prologue.kind : op.kind));
  if (!Bun.deepEquals(kinds, RUN_KINDS)) return false;
  const run = ops as Run;
  const [out, first, gateUp, , down, second, nextIn] = run;
  return (
    run.every((op, i) => i === 0 || op.x === run[i - 1].out) &&
    [out, gateUp, down, nextIn].every(
      ({ x }) => x.rows === 1 && x.phase === "decode" && x.block === K_TILE,
    ) &&
    out.residual !== undefined &&
    gateUp.matrix.gateUp &&
    down.residual === out.out &&
    !(nextIn.residual || nextIn.matrix.gateUp || nextIn.matrix.outputs % TILE_ROWS) &&
    first.rotation.signs === second.rotation.signs &&
    first.prologue.norm.epsilon === second.prologue.norm.epsilon
  );
}

function widthsOf([out, , gateUp]: Run): { mixed: number; hidden: number; inner: number } {
  return { mixed: out.x.width, hidden: out.out.width, inner: gateUp.out.width };
}

/** A block's ring, and with the two inputs after it, its shared memory. */
function memoryOf(run: Run, gpu: Gpu): { stages: number; sharedBytes: number } {
  const { mixed, hidden, inner } = widthsOf(run);
  const inputBytes = ((hidden + Math.max(mixed, inner)) / GROUP) * PERSISTENT_INPUT_BYTES;
  const room = gpu.sharedBytes - PERSISTENT_STATIC_BYTES - SPARED_BYTES - inputBytes;
  const stages = Math.min(PERSISTENT_MAX_STAGES, Math.floor(room / STAGE_BYTES));
  return { stages, sharedBytes: stages * STAGE_BYTES + inputBytes };
}

function suits(run: Run, side: Side | undefined, gpu: Gpu): boolean {
  const { mixed, hidden, inner } = widthsOf(run);
  const tileStages = ceilDiv(Math.max(mixed, inner), K_TILE * PERSISTENT_STAGE_RECORDS);
  return (
    ternaryBytes(3 * inner, hidden) >= LEAST_SECONDS * gpu.peakBytesPerSecond &&
    memoryOf(run, gpu).stages >= Math.max(PERSISTENT_MIN_STAGES, tileStages) &&
    hidden <= PERSISTENT_MAX_CHUNKS * K_TILE &&
    (side?.op.out.width ?? 0) <= gpu.smCount
  );
}

/** The runs whose launch can stand for their separate ones. It stores only the last two matmuls' results. */
function runsIn(separate: readonly Lowered[], outputs: readonly Tensor[]): Run[] {
  const lastUse = new Map<Binding, number>();
  for (const [i, { launches }] of separate.entries())
    for (const { bindings } of launches) for (const binding of bindings) lastUse.set(binding, i);
  for (const output of outputs) lastUse.set(output, separate.length);
  const ops = separate.map(({ op }) => op);
  return ops.flatMap((op, i) => {
    const run = op.kind === "matmul" ? ops.slice(i, i + RUN_KINDS.length) : [];
    if (!isRun(run)) return [];
    const unstored = [0, 1, 2, 3, 5].map((at) => run[at].out);
    return unstored.every((x) => (lastUse.get(x) as number) < i + run.length) ? [run] : [];
  });
}

function bindRun(
  run: Run,
  side: Side | undefined,
  next: Run | undefined,
  banks: Tensor,
  bank: number,
  stages: number,
): Bound {
  const [out, first, gateUp, inner, down, second, nextIn] = run;
  const nextMatrix = next?.[2].matrix;
  return bind(CUDA_PARAMS.Persistent, {
    ...widthsOf(run),
    x: out.x,
    residual: out.residual,
    stream: down.out,
    out: nextIn.out,
    outputs: nextIn.matrix.outputs,
    outWeights: out.matrix.buffer,
    gateUpWeights: gateUp.matrix.buffer,
    downWeights: down.matrix.buffer,
    inWeights: nextIn.matrix.buffer,
    hiddenSigns: first.rotation.signs,
    innerSigns: inner.rotation.signs,
    gateUpGain: first.prologue.norm.gain,
    inGain: second.prologue.norm.gain,
    epsilon: first.prologue.norm.epsilon,
    sideWeights: side?.op.weights,
    sideOut: side?.op.out,
    sideOutputs: side?.op.out.width ?? 0,
    nextWeights: nextMatrix?.buffer,
    nextTiles: nextMatrix?.inputs === gateUp.matrix.inputs ? nextMatrix.outputs / TILE_ROWS : 0,
    ...{ banks, bank, bankWords: banks.width, stages },
  });
}

/** `separate`, with one launch for each run that can have one. At `exact` the separate launches are faster. */
export function withPersistent(
  separate: Lowered[],
  sides: readonly Side[],
  outputs: readonly Tensor[],
  gpu: Gpu,
): Lowered[] {
  const decodesOneRow = separate.some(({ op }) => op.kind === "matmul" && op.x.rows === 1);
  if (!gpu.hopper || gpu.trits || gpu.precision !== "fast" || !decodesOneRow) return separate;
  const sideOf = (run: Run): Side | undefined => sides.find(({ matmul }) => matmul === run[6]);
  const runs = runsIn(separate, outputs).filter((run) => suits(run, sideOf(run), gpu));
  const words = runs.map(widthsOf).map(({ hidden, inner }) => PERSISTENT_HEADER + 4 * hidden + inner);
  const banks = tensor(2, Math.max(0, ...words));

  const fused = new Map<Op, Lowered["launches"]>(runs.flat().map((op) => [op, []]));
  for (const [i, run] of runs.entries()) {
    const { stages, sharedBytes } = memoryOf(run, gpu);
    const bound = bindRun(run, sideOf(run), runs[i + 1], banks, i % 2, stages);
    const grid = [gpu.smCount] as const;
    fused.set(run[0], [
      ...(i === 0 ? [launch("persistent_prepare", bound, { grid, threads: 32 })] : []),
      launch("persistent", bound, { grid, threads: PERSISTENT_THREADS, sharedBytes }),
    ]);
  }
  return separate.map(({ op, launches }) => ({ op, launches: fused.get(op) ?? launches }));
}
