// The delta net's launches.

import { tensor } from "../../graph/graph.ts";
import { DELTA_HEAD, type DeltaNetOp } from "../../graph/ops.ts";
import type { Settling } from "../../graph/settling.ts";
import { bindDeltaNet } from "../arguments.ts";
import { type Arguments, ceilDiv, extended, type Launch, launch, withBuffers } from "../launch.ts";
import { aloneBytes, type Gpu, STATIC_SHARED } from "./matmuls.ts";
import { CUDA_CONSTANTS, type NEXT_STATES } from "./params.ts";

const { DELTA_SLICE, DELTA_STREAM_THREADS, DELTA_CHUNK, DELTA_BLOCK_HEADS, DELTA_BLOCK_VALUES } =
  CUDA_CONSTANTS;
const { DELTA_KEY_BYTES, DELTA_VALUE_BYTES, DELTA_SCAN_BYTES } = CUDA_CONSTANTS;
const { DELTA_SCANNERS, DELTA_TEAM, DELTA_TEAM_BYTES, DELTA_STREAM_BYTES } = CUDA_CONSTANTS;

/** From this many sequences, decoding is bound by their states' traffic and not by latency. */
const WIDE_STREAMS = 5;

export const SETTLING: Settling = { chunk: DELTA_CHUNK, lazy: true };

function prefill(op: DeltaNetOp): Launch[] {
  const { keyHeads, valueHeads } = op.weights;
  const { segmentCount } = op.step;
  const chunks = Math.floor(op.qkv.rows / DELTA_CHUNK) + 2 * segmentCount;
  const chunkBytes = keyHeads * DELTA_KEY_BYTES + valueHeads * DELTA_VALUE_BYTES;
  const bound = extended(withBuffers(bindDeltaNet(op), tensor(chunks, chunkBytes / 4)), segmentCount);
  const blocks = keyHeads * ceilDiv(valueHeads / keyHeads, DELTA_BLOCK_HEADS);
  return [
    launch("delta_net_prepare", bound, {
      grid: [blocks, chunks],
      threads: 128,
    }),
    launch("delta_net_scan", bound, {
      grid: [(valueHeads * DELTA_HEAD) / DELTA_BLOCK_VALUES, segmentCount],
      threads: 256,
      sharedBytes: DELTA_SCAN_BYTES,
    }),
  ];
}

/** The heads that decoding starts on: for many streams, one for each block that the GPU holds. */
function firstHeads({ weights, step }: DeltaNetOp, gpu: Gpu): number {
  const each = gpu.sharedBytes > 2 * (DELTA_STREAM_BYTES + STATIC_SHARED) ? 2 : 1;
  return Math.min(weights.valueHeads * step.segmentCount, each * gpu.smCount);
}

/** What the wide matmul before a delta net prefetches for it. */
export function nextStates(op: DeltaNetOp | undefined, gpu: Gpu): Arguments<typeof NEXT_STATES> {
  return {
    segments: op?.step.segments,
    matrices: op?.state.matrices,
    valueHeads: op?.weights.valueHeads ?? 0,
    stateHeads: op ? firstHeads(op, gpu) : 0,
  };
}

export function deltaNet(op: DeltaNetOp, gpu: Gpu): Launch[] {
  const { keyHeads, valueHeads } = op.weights;
  const { phase, segmentCount } = op.step;
  const headsPerBlock = [3, 2, 1].find((heads) => (valueHeads / keyHeads) % heads === 0) as number;
  const grid = [(valueHeads / headsPerBlock) * (DELTA_HEAD / DELTA_SLICE), segmentCount] as const;
  if (phase === "decode") {
    const bound = extended(withBuffers(bindDeltaNet(op), undefined), segmentCount);
    if (segmentCount >= WIDE_STREAMS) {
      const shape = { threads: DELTA_STREAM_THREADS, sharedBytes: DELTA_STREAM_BYTES };
      return [launch("delta_net_streams", bound, { grid: [firstHeads(op, gpu)], ...shape })];
    }
    const spare = gpu.smCount - grid[0] * grid[1];
    if (!gpu.hopper || op.qkv.rows <= 4 || spare < 0) {
      return [
        launch("delta_net", bound, {
          grid,
          threads: DELTA_SCANNERS + DELTA_TEAM,
          sharedBytes: DELTA_TEAM_BYTES,
        }),
      ];
    }
    // It cannot wait beside a wide matmul, and would put two blocks on each SM that the matmul left first.
    const blocks = grid[0] + (segmentCount === 1 ? Math.min(spare, DELTA_HEAD / DELTA_SLICE - 1) : 0);
    const shape = { threads: DELTA_SCANNERS + 2 * DELTA_TEAM, sharedBytes: aloneBytes(gpu) };
    return [launch("delta_net_wide", bound, { grid: [blocks, segmentCount], ...shape })];
  }
  return prefill(op);
}
