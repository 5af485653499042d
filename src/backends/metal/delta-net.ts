// Kernels and launch sizes for the delta net.

import { tensor } from "../../graph/graph.ts";
import { convWidth, DELTA_HEAD, type DeltaNetOp, journalWidth } from "../../graph/ops.ts";
import { bindDeltaNet } from "../arguments.ts";
import { ceilDiv, type Launch, launch, withBuffers } from "../launch.ts";
import { SIMDS, shape } from "./launches.ts";
import { SIZES } from "./layout.ts";
import { type Choice, isChunked } from "./variants.ts";

const { DELTA_CHUNK, DELTA_SIMDS, SOLVED_FLOATS, TILE } = SIZES;

/** Up to this many rows of a sequence, each threadgroup convolves its own key head, which saves a launch. */
const MOST_FUSED_ROWS = 8;

export function deltaNet(op: DeltaNetOp, choice: Choice): Launch[] {
  const { weights, step, out, state } = op;
  const { segmentCount } = step;
  const scan = shape([DELTA_HEAD / (TILE * DELTA_SIMDS), weights.valueHeads, segmentCount], DELTA_SIMDS);
  const chunked = step.phase === "prefill" && isChunked(choice);
  if (!chunked && out.rows <= MOST_FUSED_ROWS * segmentCount)
    return [launch("delta_net", withBuffers(bindDeltaNet(op), undefined, undefined), scan)];

  // Each sequence may begin and end inside a chunk.
  const chunks = (sequences: number): number => Math.floor(out.rows / DELTA_CHUNK) + 2 * sequences;
  const bound = withBuffers(
    bindDeltaNet(op),
    tensor(out.rows + segmentCount * state.journalRows, journalWidth(weights)),
    chunked ? tensor(chunks(segmentCount), weights.valueHeads * SOLVED_FLOATS) : undefined,
  );
  const heads = ceilDiv(convWidth(weights), SIMDS * DELTA_HEAD);
  const prepare = launch("delta_prepare", bound, shape([heads, out.rows + state.journalRows, segmentCount]));
  if (!chunked) return [prepare, launch("delta_net_prepared", bound, scan)];
  return [
    prepare,
    launch("delta_solve", bound, shape([weights.keyHeads, chunks(1), segmentCount], 1)),
    launch("delta_chunks", bound, scan),
  ];
}
