// The launches of each op that runs alone.

import { tensor } from "../../graph/graph.ts";
import type { NormProjectOp, Op, TopKOp } from "../../graph/ops.ts";
import type { SampleOp } from "../../graph/sampling.ts";
import {
  bindAccept,
  bindChain,
  bindCopyRows,
  bindEmbed,
  bindHalfEmbed,
  bindLayerNorm,
  bindNormProject,
  bindSample,
  bindTopK,
} from "../arguments.ts";
import { ceilDiv, type Launch, launch, roundUp, withBuffers } from "../launch.ts";
import { attention } from "./attention.ts";
import { deltaNet } from "./delta-net.ts";
import { denseMatmul } from "./dense.ts";
import { halfMatmul } from "./half.ts";
import { chunksOf, type Gpu, prefillMatmul } from "./matmuls.ts";
import { blockConv, type Narrowed, norm } from "./narrowed.ts";
import { CUDA_CONSTANTS } from "./params.ts";
import { rotate } from "./rotate.ts";
import { linear, patchAttention } from "./vision.ts";

const { PROJECT_OUTPUTS, PROJECT_ROWS, PROJECT_SLICE } = CUDA_CONSTANTS;
const { COPY_WORDS, ROW_THREADS, SAMPLE_SLICE_WORDS, TOP_K_SLICE } = CUDA_CONSTANTS;

function normProject(op: NormProjectOp): Launch[] {
  const { rows, width } = op.out;
  const slices = ceilDiv(op.x.width, PROJECT_SLICE);
  const bound = withBuffers(bindNormProject(op), tensor(slices * rows, roundUp(width, 8) + 8));
  const sharedBytes = 4 * (PROJECT_ROWS + PROJECT_OUTPUTS) * (PROJECT_SLICE + 4);
  const grid = [ceilDiv(width, PROJECT_OUTPUTS), ceilDiv(rows, PROJECT_ROWS), slices] as const;
  return [
    launch("norm_project_slices", bound, { grid, threads: 256, sharedBytes }),
    launch("norm_project_finish", bound, { grid: [ceilDiv(rows * width, 64)], threads: 256 }),
  ];
}

function sample(op: SampleOp): Launch[] {
  const { rows, width } = op.logits;
  const slices = ceilDiv(width, TOP_K_SLICE);
  const partials = tensor(rows, slices * SAMPLE_SLICE_WORDS);
  const bound = bindSample(op, { scores: tensor(rows, width), partials, slices });
  return [
    launch("sample_scores", bound, { grid: [slices, rows], threads: 256 }),
    launch("sample_weigh", bound, { grid: [slices + 1, rows], threads: 256 }),
    launch("sample_draw", bound, { grid: [rows], threads: 1024 }),
  ];
}

function topK(op: TopKOp): Launch[] {
  const slices = ceilDiv(op.x.width, TOP_K_SLICE);
  const bound = bindTopK(op, { slices, partials: tensor(op.x.rows, 2 * slices * op.k) });
  return [
    launch("top_k_slices", bound, { grid: [slices, op.x.rows], threads: 256 }),
    launch("top_k_merge", bound, { grid: [op.x.rows], threads: 256 }),
  ];
}

export function lowerOp(op: Op, gpu: Gpu, narrowed: Narrowed): Launch[] {
  switch (op.kind) {
    case "embed":
      return [
        launch(`embed_${op.rotation.block}`, bindEmbed(op), {
          grid: [chunksOf(op.out.width), op.out.rows],
          threads: 256,
        }),
      ];
    case "rotate":
      return [rotate(op, gpu)];
    case "matmul":
      return [prefillMatmul(op, gpu)];
    case "halfEmbed":
      return [launch("half_embed", bindHalfEmbed(op), { grid: [op.out.rows], threads: ROW_THREADS })];
    case "halfMatmul":
      return halfMatmul(op);
    case "normProject":
      return normProject(op);
    case "deltaNet":
      return deltaNet(op, gpu);
    case "attention":
    case "windowAttention":
      return attention(op, gpu);
    case "denseMatmul":
      return [denseMatmul(op, gpu)];
    case "norm":
      return [norm(op, narrowed)];
    case "blockConv":
      return [blockConv(op, narrowed)];
    case "accept":
      return [launch("accept_drafts", bindAccept(op), { grid: [1], threads: 32 })];
    case "chain":
      return [launch("chain", bindChain(op), { grid: [op.chains], threads: 512 })];
    case "sample":
      return sample(op);
    case "copyRows":
      return [
        launch("copy_rows", bindCopyRows(op), {
          grid: [ceilDiv(op.width, COPY_WORDS), op.count],
          threads: 256,
        }),
      ];
    case "layerNorm":
      return [launch("layer_norm", bindLayerNorm(op), { grid: [op.x.rows], threads: ROW_THREADS })];
    case "linear":
      return linear(op, gpu);
    case "patchAttention":
      return patchAttention(op);
    case "topK":
      return topK(op);
  }
}
