// Ops as launches of the kernels in cpu/. A grid cell is one task for the thread pool. The thread count only
// decides how work is divided, never how it is summed.

import type { DenseMatmulOp } from "../../graph/draft-ops.ts";
import { tensor } from "../../graph/graph.ts";
import { type CopyRowsOp, DELTA_HEAD, type Op } from "../../graph/ops.ts";
import { type Precision, precisionOf } from "../../graph/tensor.ts";
import type { LinearOp, PatchAttentionOp } from "../../graph/vision-ops.ts";
import { GROUP } from "../../weights/types.ts";
import {
  bindAccept,
  bindBlockConv,
  bindChain,
  bindCopyRows,
  bindDeltaNet,
  bindDenseMatmul,
  bindEmbed,
  bindLayerNorm,
  bindLinear,
  bindNorm,
  bindNormProject,
  bindPatchAttention,
  bindRotate,
  bindSample,
  bindTopK,
} from "../arguments.ts";
import { ceilDiv, type Launch, launch, roundUp } from "../launch.ts";
import type { Facts } from "../library.ts";
import type { Lowering } from "../lowering.ts";
import { LARGEST_TILED_HEAD, lowerAttention } from "./attention.ts";
import { CPU_CONSTANTS } from "./constants.ts";
import { formOf, halfEmbed, halfMatmul, repackHalves } from "./half.ts";
import { STREAM_BYTES, TASKS_PER_THREAD, taskCount } from "./tasks.ts";
import { lowerMatmul, rotatedBytes } from "./ternary.ts";

const { ROW_TILE, DENSE_OUTPUTS, DENSE_PANEL, COPY_WORDS, SAMPLE_RUN } = CPU_CONSTANTS;
const { VISION_STRIP, VISION_ROWS, VISION_OUTPUTS, VISION_KEYS, VISION_SCRATCH } = CPU_CONSTANTS;
const { TILED_QUERIES, TILED_SCRATCH } = CPU_CONSTANTS;

const PREFILL_ROWS = 256;
/** A padding row costs as much as a real one, so only long passes are rounded up, and not by much. */
const UNPADDED_ROWS = 32;
const ROW_MULTIPLE = 4;

/** The fewest columns that are worth a task of `rotate`. */
const ROTATE_COLUMNS = 1024;
const PROBE_KIBIBYTES = 4096;
/** Rows that share what a task has brought into its cache. */
const DENSE_ROWS = 32;
/** The most rows for which widening dense weights in registers, for each row, beats widening them once. */
const DENSE_STREAM_ROWS = 2;
const WIDEST_VECTOR_BYTES = 64;

/** The variants whose `fast` dense matmuls are in int16. */
const INTEGER_VARIANTS = ["avx512vnni", "avx2"];

function lowerDenseMatmul(op: DenseMatmulOp, threads: number): Launch[] {
  const { rows } = op.x;
  const { outputs, inputs, bits } = op.matrix;
  const bound = bindDenseMatmul(op, tensor(rows, inputs));
  const streams = ceilDiv((outputs * inputs * bits) / 8, STREAM_BYTES);
  const grid = [taskCount(ceilDiv(outputs, DENSE_PANEL), streams, threads)] as const;
  return [
    launch("dense_arrange", bound, { grid: [rows] }),
    rows <= DENSE_STREAM_ROWS
      ? launch("dense_stream", bound, { grid })
      : launch("dense_panel", bound, { grid, sharedBytes: rows * DENSE_PANEL * WIDEST_VECTOR_BYTES }),
  ];
}

function lowerCopyRows(op: CopyRowsOp): Launch {
  const parts = Math.min(op.count, ceilDiv(op.count * op.width, COPY_WORDS));
  return launch("copy_rows", bindCopyRows(op), { grid: [parts, ceilDiv(op.width, COPY_WORDS)] });
}

function lowerLinear(op: LinearOp): Launch[] {
  const { rows, width } = op.x;
  const bound = bindLinear(op, tensor(roundUp(rows, VISION_STRIP), width));
  const grid = [ceilDiv(op.out.width, VISION_OUTPUTS), ceilDiv(rows, VISION_ROWS)] as const;
  return [
    launch("linear_arrange", bound, { grid: [ceilDiv(rows, VISION_STRIP)] }),
    launch("linear", bound, { grid, sharedBytes: VISION_SCRATCH }),
  ];
}

function lowerPatchAttention(op: PatchAttentionOp): Launch[] {
  const { rows, width } = op.qkv;
  const prepared = tensor(roundUp(rows, VISION_KEYS), width);
  const bound = bindPatchAttention(op, prepared);
  const grid = [ceilDiv(op.out.rows, TILED_QUERIES), op.out.width / op.cosSin.width] as const;
  return [
    launch("patch_prepare", bound, { grid: [prepared.rows] }),
    launch(`patch_attend_${op.cosSin.width}`, bound, { grid, sharedBytes: TILED_SCRATCH }),
  ];
}

function lowerOp(op: Op, precision: Precision, facts: Facts, tableGain: () => number): Launch[] {
  const threads = facts.units;
  if (op.kind === "copyRows") return [lowerCopyRows(op)];
  const { rows, width } = op.out;
  switch (op.kind) {
    case "embed":
      return [launch("embed", bindEmbed(op), { grid: [1, rows] })];
    case "rotate": {
      const parts = Math.min(ceilDiv(width, Math.max(op.out.block, ROTATE_COLUMNS)), ceilDiv(threads, rows));
      return [launch(`rotate_${precisionOf(op.out, precision)}`, bindRotate(op), { grid: [parts, rows] })];
    }
    case "matmul":
      return lowerMatmul(op, precisionOf(op.x, precision), facts, tableGain);
    case "halfEmbed":
      return [halfEmbed(op, precision)];
    case "halfMatmul":
      return halfMatmul(op, precision, threads);
    case "normProject": {
      const grid = [ceilDiv(rows, DENSE_ROWS), ceilDiv(width, DENSE_OUTPUTS)] as const;
      return [launch("norm_project", bindNormProject(op), { grid })];
    }
    case "deltaNet": {
      const grid = [op.weights.valueHeads, op.step.segmentCount] as const;
      return [launch("delta_net", bindDeltaNet(op), { grid, sharedBytes: 4 * DELTA_HEAD ** 2 })];
    }
    case "attention":
    case "windowAttention":
      return lowerAttention(op, threads);
    case "topK":
      return [launch("top_k", bindTopK(op, { partials: undefined, slices: 1 }), { grid: [rows] })];
    case "sample": {
      const sharedBytes = 4 * ceilDiv(op.logits.width, SAMPLE_RUN);
      const work = { scores: tensor(rows, op.logits.width), partials: undefined, slices: 1 };
      return [launch("sample", bindSample(op, work), { grid: [rows], sharedBytes })];
    }
    case "norm":
      return [launch("norm", bindNorm(op), { grid: [rows] })];
    case "denseMatmul":
      return lowerDenseMatmul(op, threads);
    case "blockConv":
      return [launch("block_conv", bindBlockConv(op), { grid: [rows] })];
    case "layerNorm":
      return [launch("layer_norm", bindLayerNorm(op), { grid: [op.x.rows] })];
    case "linear":
      return lowerLinear(op);
    case "patchAttention":
      return lowerPatchAttention(op);
    case "accept":
      return [launch("accept_drafts", bindAccept(op), { grid: [1] })];
    case "chain":
      return [launch("chain", bindChain(op), { grid: [op.chains] })];
  }
}

/** `tableGain` is as in tables.ts, and is asked only for a matmul that could use tables. */
export function cpuLowering(facts: Facts, precision: Precision, tableGain: () => number): Lowering {
  const threads = facts.units;
  return {
    rowTile: ROW_TILE,
    inputTile: GROUP,
    prefillRows: PREFILL_ROWS,
    prefillMatchesDecode: (headDim) => headDim > LARGEST_TILED_HEAD,
    bucket: (rows) => (rows <= UNPADDED_ROWS ? rows : roundUp(rows, ROW_MULTIPLE)),
    rotatedBytes: (x) => rotatedBytes(x, precisionOf(x, precision), facts),
    repackShape: (rows) => ({ grid: [Math.min(rows / ROW_TILE, TASKS_PER_THREAD * threads)] }),
    repackHalves: (bound, rows, inputs, packed) =>
      repackHalves(bound, rows, inputs, formOf({ packed }, precision)),
    packsBf16: precision === "fast" && INTEGER_VARIANTS.includes(facts.kernels),
    probeShape: (kibibytes) => ({ grid: [roundUp(ceilDiv(kibibytes, PROBE_KIBIBYTES), threads)] }),
    lower: (ops) => ops.map((op) => ({ op, launches: lowerOp(op, precision, facts, tableGain) })),
  };
}
