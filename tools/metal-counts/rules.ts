// Which kernels are counted, and what their counts must be.

import type { Counts } from "./listing.ts";

/** Two wide tiles that only `tune` picks, and int8 prefill with trits, may keep a few values in memory. */
const MAY_SPILL = /^(attention_prefill_24|tensor_prefill_(128x4|int8)_trits)/;
const SPILL_BYTES = 128;
/** These run when a model loads, or have one narrow loop. */
const COLD = /repack|^(probe|half_embed|half_narrow|linear_narrow|layer_norm|patch_prepare)/;

/** While a weight arrives, an Apple GPU has time for about four instructions. */
const ONE_ROW_BUDGET = 2.5;
/** A lane's weights in one trip of a scalar matmul are a multiple of this. */
const TRIP_WEIGHTS = 128;

export function isHot(kernel: string): boolean {
  return !COLD.test(kernel);
}

/**
 * A lane's multiply-adds in one trip of the main loop. A stand-in instruction is for 8, or on a tensor unit 16, of
 * which two planes need two.
 */
export function tripWork(kernel: string, { loop }: Counts): number | undefined {
  if (!loop) return undefined;
  if (loop.matrixSteps > 0) return loop.matrixSteps * (/^tensor_(?!verify_planes)/.test(kernel) ? 16 : 8);
  return loop.multiplyAdds - (loop.multiplyAdds % TRIP_WEIGHTS);
}

/** Of a ternary decode matmul's main loop, without its matrix instructions. */
export function instructionsPerWeight(kernel: string, counts: Counts): number | undefined {
  const rows = /^(?:matmul|tensor_verify)_(?!prefill)\D*?(?:int8_)?(\d+)(?:x\d+)?(?:_trits)?$/.exec(
    kernel,
  )?.[1];
  const work = tripWork(kernel, counts);
  return rows && work && counts.loop ? (counts.loop.instructions * Number(rows)) / work : undefined;
}

export function faultsOf(kernels: ReadonlyMap<string, Counts>): string[] {
  return [...kernels].flatMap(([kernel, counts]) => {
    if (counts.stackBytes > (MAY_SPILL.test(kernel) ? SPILL_BYTES : 0))
      return `${kernel} spills: each thread keeps ${counts.stackBytes} bytes in memory. Keep fewer values alive.`;
    if (!/^matmul_(rows|wide)_1$/.test(kernel)) return [];
    const each = instructionsPerWeight(kernel, counts) ?? Number.NaN;
    return each <= ONE_ROW_BUDGET
      ? []
      : `${kernel} takes ${each.toFixed(2)} instructions a weight, over ${ONE_ROW_BUDGET}.`;
  });
}
