// Ternary matmuls. Every kernel gives a row the same bits, so the choice among them depends on speed alone.

import type { MatmulOp } from "../../graph/ops.ts";
import type { Precision, Rotated } from "../../graph/tensor.ts";
import { ternaryBytes } from "../../graph/traffic.ts";
import { GROUP } from "../../weights/types.ts";
import { bindMatmul } from "../arguments.ts";
import { ceilDiv, extended, type Launch, launch, roundUp } from "../launch.ts";
import type { Facts } from "../library.ts";
import { CPU_CONSTANTS } from "./constants.ts";
import { rowsForTables, TABLE_VARIANTS, tableShape } from "./tables.ts";
import { STREAM_BYTES, taskCount } from "./tasks.ts";

const { ROW_TILE, STREAM_ROWS, PANEL, PANEL_STRIP, PANEL_ROWS, AMX_PLANES } = CPU_CONSTANTS;

/** Bytes of each activation, and of the scale and offset that a block of them shares. */
const PLANES: Record<Precision, number> = { fast: 1, exact: 2 };
const BLOCK_SCALE_BYTES = 8;

export function rotatedBytes({ rows, width }: Rotated, precision: Precision, { amx }: Facts): number {
  const overread = amx ? AMX_PLANES * GROUP : 0;
  return rows * (width * PLANES[precision] + (width / GROUP) * BLOCK_SCALE_BYTES) + overread;
}

export function lowerMatmul(
  op: MatmulOp,
  precision: Precision,
  { units: threads, kernels, amx }: Facts,
  tableGain: () => number,
): Launch[] {
  const { rows } = op.x;
  const { outputs, inputs, layout } = op.matrix;
  const [planes, kind] = [PLANES[precision], layout === "trits" ? `${precision}_trits` : precision];
  const tabled = TABLE_VARIANTS.includes(kernels) ? rowsForTables(rows, planes) : 0;
  const tables = tabled > 0 && tableShape(outputs, tabled, planes, threads, tableGain());
  const bound = extended(bindMatmul(op, GROUP), tables ? tabled : 0);
  const streams = ceilDiv(ternaryBytes(outputs, inputs), STREAM_BYTES);
  const streamed = launch(`matmul_decode_${kind}`, bound, {
    grid: [taskCount(ceilDiv(outputs, ROW_TILE), streams, threads)],
  });
  if (tables) return [launch(`matmul_tables_${kind}`, bound, tables), ...(tabled < rows ? [streamed] : [])];
  // A band of AMX costs the same however few rows it has, and pays from half full.
  if (amx ? rows * planes <= AMX_PLANES / 2 : rows <= STREAM_ROWS) return [streamed];
  return [
    launch(`matmul_prefill_${amx ? "amx_" : ""}${kind}`, bound, {
      grid: [taskCount(ceilDiv(outputs, PANEL_STRIP), ceilDiv(outputs, PANEL), threads)],
      sharedBytes: 4 * roundUp(rows, PANEL_ROWS) * PANEL,
    }),
  ];
}
