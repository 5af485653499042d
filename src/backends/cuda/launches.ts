// The launches of each op that runs alone.

import type { WindowAttentionOp } from "../../graph/draft-ops.ts";
import { tensor } from "../../graph/graph.ts";
import {
  type AttentionOp,
  DELTA_HEAD,
  type DeltaNetOp,
  KV_BLOCK,
  kvTileBytes,
  type Op,
  type TopKOp,
} from "../../graph/ops.ts";
import type { LinearOp, PatchAttentionOp } from "../../graph/vision-ops.ts";
import { EngineError } from "../../util/errors.ts";
import {
  bindAttention,
  bindBlockConv,
  bindChain,
  bindCopyRows,
  bindDeltaNet,
  bindEmbed,
  bindHalfEmbed,
  bindLayerNorm,
  bindLinear,
  bindNorm,
  bindNormProject,
  bindPatchAttention,
  bindSample,
  bindTopK,
} from "../arguments.ts";
import { ceilDiv, extended, type Launch, launch, roundUp } from "../launch.ts";
import { denseMatmul } from "./dense.ts";
import { halfMatmul, TILE_BLOCK } from "./half.ts";
import { aloneBytes, type Card, chunksOf, prefillMatmul, rotate } from "./matmuls.ts";
import { CUDA_CONSTANTS } from "./params.ts";

const { DELTA_SLICE, DELTA_THREADS, DENSE_OUTPUTS, DENSE_ROWS, DENSE_STAGES } = CUDA_CONSTANTS;
const { KEY_TILE, KV_PADDING, MAX_SPLITS, QUERY_TILE, RAW_STAGES, SPLIT_EXTRA } = CUDA_CONSTANTS;
const { COPY_WORDS, TOP_K_SLICE } = CUDA_CONSTANTS;
const { LINEAR_TILE, PATCH_QUERIES, PATCH_STRIDE, ROW_THREADS } = CUDA_CONSTANTS;

function deltaNet(op: DeltaNetOp, card: Card): Launch {
  const { keyHeads, valueHeads } = op.weights;
  const headsPerBlock = [3, 2, 1].find((heads) => (valueHeads / keyHeads) % heads === 0) as number;
  const grid = [(valueHeads / headsPerBlock) * (DELTA_HEAD / DELTA_SLICE), op.step.segmentCount] as const;
  const sharedBytes = op.step.phase === "prefill" ? aloneBytes(card) : 0;
  return launch("delta_net", bindDeltaNet(op), { grid, threads: DELTA_THREADS, sharedBytes });
}

function attention(op: AttentionOp | WindowAttentionOp): Launch[] {
  const { heads, kvHeads, headDim: head } = op.weights;
  const { rows } = op.qkv;
  const name = op.kind === "attention" ? "attention" : "window";
  const rowsPerBlock = Math.floor(QUERY_TILE / (heads / kvHeads));
  if (rowsPerBlock < 1) {
    const message = `CUDA attention takes at most ${QUERY_TILE} query heads for each KV head. Use --backend cpu.`;
    throw new EngineError("unsupported_model", message);
  }
  const split = op.step.phase === "decode";
  // A window is short, so fewer splits already fill the card.
  const splits = !split ? 1 : op.kind === "attention" ? MAX_SPLITS : MAX_SPLITS / 2;
  const common = bindAttention(op, {
    queries: tensor(rows * heads, head / 2),
    partials: split ? tensor(rows * heads * splits, head + SPLIT_EXTRA) : undefined,
    splits,
  });
  const bound = extended(common, op.step.segmentCount);
  const narrow = op.kind === "attention" && op.cache.bits === 8;
  const suffix = narrow ? `_${head}_kv8` : `_${head}`;
  const tileBytes = 2 * KEY_TILE * (head + KV_PADDING) * 2;
  const rawTileBytes = (2 * KEY_TILE * kvTileBytes(head, 8)) / KV_BLOCK;
  const store = launch(`${name}_store${suffix}`, bound, {
    grid: [ceilDiv(heads + 2 * kvHeads, 4), rows],
    threads: 128,
  });
  if (heads === 0) return [store];
  const attend = launch(`${name}_${split ? "split" : "whole"}${suffix}`, bound, {
    grid: [splits, kvHeads, ceilDiv(rows, rowsPerBlock) + op.step.segmentCount - 1],
    threads: 2 * QUERY_TILE,
    sharedBytes: tileBytes + (narrow ? RAW_STAGES * rawTileBytes : tileBytes),
  });
  return split
    ? [store, attend, launch(`${name}_merge_${head}`, bound, { grid: [heads, rows], threads: head })]
    : [store, attend];
}

function topK(op: TopKOp): Launch[] {
  const slices = ceilDiv(op.x.width, TOP_K_SLICE);
  const bound = bindTopK(op, { slices, partials: tensor(op.x.rows, 2 * slices * op.k) });
  return [
    launch("top_k_slices", bound, { grid: [slices, op.x.rows], threads: 256 }),
    launch("top_k_merge", bound, { grid: [op.x.rows], threads: 256 }),
  ];
}

function linear(op: LinearOp): Launch[] {
  const { rows, width } = op.x;
  const bound = bindLinear(op, tensor(rows, width / 2));
  return [
    launch("linear_narrow", bound, { grid: [rows], threads: ROW_THREADS }),
    launch(`linear_${op.layer.activation}`, bound, {
      grid: [ceilDiv(op.out.width, LINEAR_TILE), ceilDiv(rows, LINEAR_TILE)],
      ...TILE_BLOCK,
    }),
  ];
}

function patchAttention(op: PatchAttentionOp): Launch[] {
  const prepared = tensor(
    roundUp(op.qkv.rows, PATCH_QUERIES),
    ((op.qkv.width / op.turns.width) * PATCH_STRIDE) / 2,
  );
  const bound = bindPatchAttention(op, prepared);
  return [
    launch(`patch_prepare_${op.turns.width}`, bound, { grid: [prepared.rows], threads: ROW_THREADS }),
    launch(`patch_attend_${op.turns.width}`, bound, {
      grid: [ceilDiv(op.out.rows, PATCH_QUERIES), op.out.width / op.turns.width],
      threads: PATCH_QUERIES,
    }),
  ];
}

export function lowerOp(op: Op, card: Card): Launch[] {
  switch (op.kind) {
    case "embed":
      return [
        launch(`embed_${op.rotation.block}`, bindEmbed(op), {
          grid: [chunksOf(op.out.width), op.out.rows],
          threads: 256,
        }),
      ];
    case "rotate":
      return [rotate(op, card)];
    case "matmul":
      return [prefillMatmul(op, card)];
    case "halfEmbed":
      return [launch("half_embed", bindHalfEmbed(op), { grid: [op.out.rows], threads: ROW_THREADS })];
    case "halfMatmul":
      return halfMatmul(op);
    case "normProject": {
      const grid = [ceilDiv(op.out.width, DENSE_OUTPUTS), ceilDiv(op.out.rows, DENSE_ROWS)] as const;
      const sharedBytes = Math.max(DENSE_STAGES * (DENSE_ROWS + DENSE_OUTPUTS + 1) * 512, aloneBytes(card));
      return [
        launch("norm_project", bindNormProject(op), {
          grid,
          threads: DENSE_ROWS * DENSE_OUTPUTS,
          sharedBytes,
        }),
      ];
    }
    case "deltaNet":
      return [deltaNet(op, card)];
    case "attention":
    case "windowAttention":
      return attention(op);
    case "denseMatmul":
      return [denseMatmul(op, card)];
    case "norm":
      return [launch("norm", bindNorm(op), { grid: [op.x.rows], threads: 512 })];
    case "blockConv":
      return [
        launch("block_conv", bindBlockConv(op), {
          grid: [ceilDiv(op.x.width, 1024), op.x.rows],
          threads: 256,
        }),
      ];
    case "chain":
      return [launch("chain", bindChain(op), { grid: [op.chains], threads: 512 })];
    case "sample":
      return [launch("sample", bindSample(op), { grid: [op.logits.rows], threads: 1024 })];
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
      return linear(op);
    case "patchAttention":
      return patchAttention(op);
    case "topK":
      return topK(op);
  }
}
