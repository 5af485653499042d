// The conformance suite as a check of the machine that the engine is running on.

import { EngineError, messageOf } from "../errors.ts";
import type { Backend } from "../graph/backend.ts";
import type { Case } from "./case.ts";
import { projectionCase } from "./linear.ts";
import { CASES, checkCase } from "./suite.ts";

/** Metal has a kernel for exactly four rows, which no small case of the suite reaches. */
const FOUR_ROWS = projectionCase({ phase: "decode", rows: 4, inputs: 1024, outputs: [24] });

export const ALL_CHECKS: readonly Case[] = [...CASES, FOUR_ROWS];
export const QUICK_CHECKS: readonly Case[] = ALL_CHECKS.filter((entry) => !entry.large);

export interface Finding {
  readonly name: string;
  readonly passed: boolean;
  /** The figures, or the error that stopped the case. */
  readonly detail: string;
}

export function examine(entry: Case, backend: Backend): Finding {
  const { name } = entry;
  try {
    const { error, limit, passed } = checkCase(entry, backend);
    const figure = Number.isFinite(error) ? `error ${error.toExponential(1)}` : "not a number";
    if ("pairs" in entry) return { name, passed, detail: passed ? "same bits" : `bits differ, ${figure}` };
    return { name, passed, detail: `${figure}, limit ${limit.toExponential(0)}` };
  } catch (error) {
    return { name, passed: false, detail: messageOf(error) };
  }
}

/** Refuses a device whose kernels give wrong answers on small inputs. */
export function quickSelfTest(backend: Backend): void {
  for (const entry of QUICK_CHECKS) {
    const { name, passed, detail } = examine(entry, backend);
    if (passed) continue;
    throw new EngineError(
      "backend_unavailable",
      `${backend.device} failed the self-test "${name}" (${detail}), so its output could be wrong. ` +
        `Use --backend cpu, and report the output of \`mlxfast doctor --backend ${backend.name}\`.`,
    );
  }
}
