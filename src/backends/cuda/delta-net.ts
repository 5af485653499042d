// The delta net's launches.

import { tensor } from "../../graph/graph.ts";
import { DELTA_HEAD, type DeltaNetOp } from "../../graph/ops.ts";
import { bindDeltaNet } from "../arguments.ts";
import { ceilDiv, extended, type Launch, launch, withBuffers } from "../launch.ts";
import { aloneBytes, type Gpu } from "./matmuls.ts";
import { CUDA_CONSTANTS } from "./params.ts";

const { DELTA_BATCH, DELTA_SLICE, DELTA_STAGE_BYTES } = CUDA_CONSTANTS;
const { DELTA_SCANNERS, DELTA_TEAM, DELTA_TEAM_BYTES } = CUDA_CONSTANTS;

export function deltaNet(op: DeltaNetOp, gpu: Gpu): Launch[] {
  const { keyHeads, valueHeads } = op.weights;
  const { phase, segmentCount } = op.step;
  const headsPerBlock = [3, 2, 1].find((heads) => (valueHeads / keyHeads) % heads === 0) as number;
  const grid = [(valueHeads / headsPerBlock) * (DELTA_HEAD / DELTA_SLICE), segmentCount] as const;
  if (phase === "decode") {
    const bound = extended(withBuffers(bindDeltaNet(op), undefined), 0);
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
  const capacity = op.qkv.rows + segmentCount * op.state.journalRows;
  const bound = extended(
    withBuffers(bindDeltaNet(op), tensor(keyHeads * capacity, 2 * DELTA_HEAD)),
    capacity,
  );
  const batches = ceilDiv(op.qkv.rows + op.state.journalRows, DELTA_BATCH);
  const sharedBytes = Math.max(2 * DELTA_STAGE_BYTES, aloneBytes(gpu));
  return [
    launch("delta_net_prepare", bound, {
      grid: [ceilDiv(2 * keyHeads, 4), batches, segmentCount],
      threads: 128,
    }),
    launch("delta_net_scan", bound, { grid, threads: 256, sharedBytes }),
  ];
}
