// Attention's launches.

import type { WindowAttentionOp } from "../../graph/draft-ops.ts";
import { tensor } from "../../graph/graph.ts";
import { type AttentionOp, KV_BLOCK, kvTileBytes } from "../../graph/ops.ts";
import { EngineError } from "../../util/errors.ts";
import { bindAttention } from "../arguments.ts";
import { ceilDiv, extended, type Launch, launch, roundUp, type Shape } from "../launch.ts";
import { type Gpu, STATIC_SHARED } from "./matmuls.ts";
import { CUDA_CONSTANTS } from "./params.ts";

const { KEY_TILE, KV_PADDING, MAX_SPLITS, QUERY_TILE, RAW_STAGES, SPLIT_EXTRA } = CUDA_CONSTANTS;
const { HOPPER_PAIRS, MERGE_THREADS, SHORT_BYTES, SHORT_GROUP } = CUDA_CONSTANTS;

/** The launch of `attention_short`, where a block for each sequence and KV head nearly fills the GPU. */
function shortShape(op: AttentionOp | WindowAttentionOp, gpu: Gpu): Shape | undefined {
  const { heads, kvHeads, headDim } = op.weights;
  const { phase, segmentCount } = op.step;
  const sharedBytes = SHORT_BYTES + 8 * KEY_TILE * headDim;
  const oneRowEach = phase === "decode" && op.qkv.rows <= roundUp(segmentCount, 16);
  const many = oneRowEach && kvHeads * Math.min(op.qkv.rows, segmentCount) >= 0.7 * gpu.smCount;
  const fits = heads <= SHORT_GROUP * kvHeads && sharedBytes + STATIC_SHARED <= gpu.sharedBytes;
  if (op.kind !== "attention" || op.cache.bits < 16 || !many || !fits) return undefined;
  return { grid: [kvHeads, segmentCount], threads: 128, sharedBytes };
}

export function attention(op: AttentionOp | WindowAttentionOp, gpu: Gpu): Launch[] {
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
  const runs = ceilDiv(rows, rowsPerBlock) + op.step.segmentCount - 1;
  // With many sequences most splits are short or empty, and a block for each would cost more than their keys.
  // One sequence may hold nearly all the keys, so where blocks are few, the device shares them out.
  const enough = 2 ** Math.floor(Math.log2((16 * gpu.smCount) / (kvHeads * runs)));
  const shares = split && op.kind === "attention" && op.step.segmentCount > 1 && enough < 8;
  const sharedBlocks = shares ? ceilDiv(8 * gpu.smCount, kvHeads) : 0;
  const short = shortShape(op, gpu);
  const bound = extended(common, op.step.segmentCount, sharedBlocks, short ? MAX_SPLITS * KEY_TILE : 0);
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
    const pairRuns = ceilDiv((rows * heads) / kvHeads, HOPPER_PAIRS) + op.step.segmentCount - 1;
    // Two tiles of queries, and two stages each of keys and values.
    const shape = {
      grid: [2, kvHeads, pairRuns] as const,
      threads: 384,
      sharedBytes: 6 * KV_BLOCK * 2 * head + 1024,
    };
    return [store, launch(`attention_hopper${format}`, bound, shape)];
  }
  const attend = launch(`${name}_${split ? "split" : "whole"}${suffix}`, bound, {
    grid: [sharedBlocks ? 1 : Math.min(splits, Math.max(1, enough)), kvHeads, runs + sharedBlocks],
    threads: 2 * QUERY_TILE,
    sharedBytes: tileBytes + (bits === 16 ? tileBytes : RAW_STAGES * rawTileBytes),
  });
  if (!split) return [store, attend];
  const merge = launch(`${name}_merge_${head}`, bound, { grid: [heads, rows], threads: MERGE_THREADS });
  return [store, ...(short ? [launch(`attention_short_${head}`, bound, short)] : []), attend, merge];
}
