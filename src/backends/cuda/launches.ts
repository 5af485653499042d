// The launches of each op that runs alone.

import type { WindowAttentionOp } from "../../graph/draft-ops.ts";
import { tensor } from "../../graph/graph.ts";
import {
  type AttentionOp,
  KV_BLOCK,
  kvTileBytes,
  type NormProjectOp,
  type Op,
  type TopKOp,
} from "../../graph/ops.ts";
import type { SampleOp } from "../../graph/sampling.ts";
import { EngineError } from "../../util/errors.ts";
import {
  bindAccept,
  bindAttention,
  bindBlockConv,
  bindChain,
  bindCopyRows,
  bindEmbed,
  bindHalfEmbed,
  bindLayerNorm,
  bindNorm,
  bindNormProject,
  bindSample,
  bindTopK,
} from "../arguments.ts";
import { ceilDiv, extended, type Launch, launch, roundUp, withBuffers } from "../launch.ts";
import { deltaNet } from "./delta-net.ts";
import { denseMatmul } from "./dense.ts";
import { halfMatmul } from "./half.ts";
import { chunksOf, type Gpu, prefillMatmul, rotate } from "./matmuls.ts";
import { CUDA_CONSTANTS } from "./params.ts";
import { linear, patchAttention } from "./vision.ts";

const { HOPPER_PAIRS, PROJECT_OUTPUTS, PROJECT_ROWS, PROJECT_SLICE } = CUDA_CONSTANTS;
const { KEY_TILE, KV_PADDING, MAX_SPLITS, QUERY_TILE, RAW_STAGES, SPLIT_EXTRA } = CUDA_CONSTANTS;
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

function attention(op: AttentionOp | WindowAttentionOp, gpu: Gpu): Launch[] {
  const { heads, kvHeads, headDim: head } = op.weights;
  const { rows } = op.qkv;
  const name = op.kind === "attention" ? "attention" : "window";
  const rowsPerBlock = Math.floor(QUERY_TILE / (heads / kvHeads));
  if (rowsPerBlock < 1) {
    const message = `CUDA attention takes at most ${QUERY_TILE} query heads for each KV head. Use --backend cpu.`;
    throw new EngineError("unsupported_model", message);
  }
  const split = op.step.phase === "decode";
  // A window is short, so fewer splits already fill the GPU.
  const splits = !split ? 1 : op.kind === "attention" ? MAX_SPLITS : MAX_SPLITS / 2;
  const common = bindAttention(op, {
    queries: tensor(rows * heads, head / 2),
    partials: split ? tensor(rows * heads * splits, head + SPLIT_EXTRA) : undefined,
    splits,
  });
  const bound = extended(common, op.step.segmentCount);
  const bits = op.kind === "attention" ? op.cache.bits : 16;
  const format = bits === 16 ? "" : `_kv${bits}`;
  const suffix = `_${head}${format}`;
  const tileBytes = 2 * KEY_TILE * (head + KV_PADDING) * 2;
  const rawTileBytes = (2 * KEY_TILE * kvTileBytes(head, bits)) / KV_BLOCK;
  const store = launch(`${name}_store${suffix}`, bound, {
    grid: [ceilDiv(heads + 2 * kvHeads, 4), rows],
    threads: 128,
  });
  if (heads === 0) return [store];
  if (gpu.hopper && !split && op.kind === "attention" && head === 256) {
    const runs = ceilDiv((rows * heads) / kvHeads, HOPPER_PAIRS) + op.step.segmentCount - 1;
    // Two tiles of queries, and two stages each of keys and values.
    const shape = {
      grid: [2, kvHeads, runs] as const,
      threads: 384,
      sharedBytes: 6 * KV_BLOCK * 2 * head + 1024,
    };
    return [store, launch(`attention_hopper${format}`, bound, shape)];
  }
  const runs = ceilDiv(rows, rowsPerBlock) + op.step.segmentCount - 1;
  // With many sequences most splits are short or empty, and a block for each would cost more than their keys.
  // There are still several waves of blocks, since one sequence may hold nearly all the keys.
  const enough = 2 ** Math.floor(Math.log2((16 * gpu.smCount) / (kvHeads * runs)));
  const attend = launch(`${name}_${split ? "split" : "whole"}${suffix}`, bound, {
    grid: [Math.min(splits, Math.max(1, enough)), kvHeads, runs],
    threads: 2 * QUERY_TILE,
    sharedBytes: tileBytes + (bits === 16 ? tileBytes : RAW_STAGES * rawTileBytes),
  });
  return split
    ? [
        store,
        attend,
        launch(`${name}_merge_${head}`, bound, {
          grid: [heads, rows],
          threads: CUDA_CONSTANTS.MERGE_THREADS,
        }),
      ]
    : [store, attend];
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

export function lowerOp(op: Op, gpu: Gpu): Launch[] {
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
      return [launch("norm", bindNorm(op), { grid: [op.x.rows], threads: 512 })];
    case "blockConv":
      return [
        launch("block_conv", bindBlockConv(op), {
          grid: [ceilDiv(op.x.width, 1024), op.x.rows],
          threads: 256,
        }),
      ];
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
