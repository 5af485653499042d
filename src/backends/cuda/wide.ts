// The decode matmul that takes two passes at once, and when it is the quicker.

import type { MatmulOp } from "../../graph/ops.ts";
import { precisionOf } from "../../graph/tensor.ts";
import { GROUP } from "../../weights/types.ts";
import { type Arguments, bind, ceilDiv, type Launch, launch } from "../launch.ts";
import { nextStates } from "./delta-net.ts";
import { columnsOf, type Gpu } from "./matmuls.ts";
import { CUDA_CONSTANTS, CUDA_PARAMS, type DECODE_COMMON } from "./params.ts";
import type { Job } from "./prefetch.ts";

const { TILE_ROWS, WIDE_COLUMNS, WIDE_SETS, WIDE_STAGES, WIDE_STAGE_BYTES } = CUDA_CONSTANTS;
const { CLUSTER_BLOCKS, CLUSTER_INBOX_BYTES, CLUSTER_STAGES } = CUDA_CONSTANTS;
const SET_OUTPUTS = 4 * TILE_ROWS;

/** An H100's nanoseconds for a group of inputs: by the sets in a round of `matmul_wide`, and for one set in a pass. */
const ROUND_TIMES = [0, 260, 360, 510];
const PASS_TIME = 105;
/** What it takes the blocks of a cluster to meet, and to add up their sums. */
const CLUSTER_NANOSECONDS = 2500;

interface WideShape {
  /** The blocks or clusters that divide the outputs, for each pair of passes. */
  readonly shares: number;
  readonly pairs: number;
  readonly clustered: boolean;
}

/**
 * `matmul_wide` takes less time for its work than narrow passes do. Where there are too few outputs for every SM,
 * clusters divide the inputs too. All three give the same bits.
 */
function shapeOf({ x, matrix }: MatmulOp, gpu: Gpu): WideShape | undefined {
  const { passes, columns } = columnsOf(x, gpu);
  if (!gpu.hopper || passes < 2 || 2 * columns !== WIDE_COLUMNS) return undefined;
  const [sets, pairs, groups] = [ceilDiv(matrix.outputs, SET_OUTPUTS), ceilDiv(passes, 2), x.width / GROUP];
  const sharesOf = (units: number, across: number): number =>
    Math.min(sets, Math.max(1, Math.floor(units / across)));
  const timeOf = (shares: number): number => {
    const most = ceilDiv(sets, shares);
    return groups * (Math.floor(most / WIDE_SETS) * ROUND_TIMES[WIDE_SETS] + ROUND_TIMES[most % WIDE_SETS]);
  };
  const [blocks, clusters] = [sharesOf(gpu.smCount, pairs), sharesOf(gpu.clusters, pairs)];
  const inPasses = groups * ceilDiv(sets, sharesOf(gpu.smCount, passes)) * PASS_TIME;
  const inClusters = timeOf(clusters) / CLUSTER_BLOCKS + CLUSTER_NANOSECONDS;
  if (gpu.clusters >= pairs && inClusters < Math.min(timeOf(blocks), inPasses))
    return { shares: clusters, pairs, clustered: true };
  return timeOf(blocks) < inPasses ? { shares: blocks, pairs, clustered: false } : undefined;
}

export function wideMatmul(
  op: MatmulOp,
  next: Job<MatmulOp> | undefined,
  common: Arguments<typeof DECODE_COMMON>,
  gpu: Gpu,
): Launch | undefined {
  const shape = shapeOf(op, gpu);
  if (!shape) return undefined;
  const { shares, pairs, clustered } = shape;
  const delta = next?.between.find((op) => op.kind === "deltaNet");
  const bound = bind(CUDA_PARAMS.WideMatmul, {
    ...common,
    ...nextStates(delta, gpu),
    passes: columnsOf(op.x, gpu).passes,
    nextShares: (next && shapeOf(next.op, gpu)?.shares) ?? 0,
  });
  const form = `${clustered ? "cluster_" : ""}${gpu.trits ? "trits_" : ""}${precisionOf(op.x, gpu.precision)}`;
  const ringBytes = (clustered ? CLUSTER_STAGES : WIDE_STAGES) * WIDE_STAGE_BYTES;
  return launch(`matmul_wide_${form}`, bound, {
    grid: [shares * (clustered ? CLUSTER_BLOCKS : 1), pairs],
    threads: 128 * (WIDE_SETS + 1),
    sharedBytes: ringBytes + (clustered ? CLUSTER_INBOX_BYTES : 0) + 1024,
  });
}
