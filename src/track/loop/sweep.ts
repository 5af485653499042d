// Times one prompt at every depth.

import { totalOf } from "../../engine/speculative/step.ts";
import { table } from "../../eval/speed-report.ts";
import { EngineError } from "../../util/errors.ts";
import { runWorkload, type Workload, type WorkloadRun } from "./workload.ts";

export interface DepthResult extends Pick<WorkloadRun, "rounds"> {
  readonly depth: number;
  readonly tokensPerSecond: number;
}

/** Serial decoding, and then `depths`. Each pass runs them all, and each keeps its fastest. */
export function sweep(
  workload: Workload,
  depths: readonly number[],
  passes: number,
  say: (line: string) => void,
): DepthResult[] {
  const best = new Map<number, DepthResult>();
  let serial: readonly number[] | undefined;
  for (let pass = 1; pass <= passes; pass++) {
    say(`Pass ${pass} of ${passes}`);
    for (const depth of [0, ...depths]) {
      const { prefill, rounds, tokens } = runWorkload(workload, depth);
      serial ??= tokens;
      if (!Bun.deepEquals(tokens, serial)) {
        const message = `Depth ${depth} gave other tokens than serial decoding. Check the kernels with \`mlxfast doctor\`.`;
        throw new EngineError("device_failure", message);
      }
      const tokensPerSecond =
        (1000 * (tokens.length - 1)) / (rounds[rounds.length - 1].ended - prefill.ended);
      if (tokensPerSecond > (best.get(depth)?.tokensPerSecond ?? 0))
        best.set(depth, { depth, rounds, tokensPerSecond });
    }
  }
  return [...best.values()];
}

export function formatSweep(results: readonly DepthResult[]): string[] {
  const rows = results.map(({ depth, rounds, tokensPerSecond }) => [
    depth === 0 ? "serial" : `${depth}`,
    tokensPerSecond.toFixed(1),
    (tokensPerSecond / results[0].tokensPerSecond).toFixed(2),
    `${rounds.length}`,
    `${rounds.reduce((sum, { drafts }) => sum + drafts.length + 1, 0)}`,
    ...(["drafter", "lookup"] as const).map((source) => {
      const { proposed, accepted } = totalOf(rounds, source);
      return proposed > 0 ? `${accepted} of ${proposed}` : "";
    }),
  ]);
  return table([
    ["depth", "tok/s", "gain", "rounds", "rows", "drafter accepted", "lookup accepted"],
    ...rows,
  ]);
}
