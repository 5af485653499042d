// The conformance suite as a check of the machine that the engine is running on.

import { messageOf } from "../../util/errors.ts";
import { QWEN3_5_HEAD } from "../../weights/text-config.ts";
import type { Backend } from "../backend.ts";
import type { KvBits } from "../ops.ts";
import { MAX_VERIFY_ROWS } from "../tensor.ts";
import { BF16_ERROR, bf16, type Case, sliceRows } from "./case.ts";
import { CASES, checkCase } from "./suite.ts";

/** Metal picks other kernels at each of these widths, and fuses the rotation at some. */
const WIDTHS = [1, 2, 3, 4, 8, 16];

export const SHARED_NORM: Case = {
  name: `decode matmul beside a dense one: a row is the same at widths ${WIDTHS.join(", ")}`,
  pairs: (rig) => {
    const inputs = 2048;
    const matrix = rig.backend.loadMatrix({ stacked: [rig.ternary(24, inputs)] });
    rig.own(matrix.buffer);
    const norm = rig.norm(inputs);
    const rotation = rig.rotation(inputs);
    const dense = rig.buffer(rig.random.normals(2 * inputs));
    const x = rig.random.normals(Math.max(...WIDTHS) * inputs);
    const results = WIDTHS.map((rows) =>
      rig.evaluate({ rows, rowCount: rig.backend.bucket(rows, "decode") }, (g, input) => {
        const h = input(sliceRows(x, inputs, 0, rows));
        const out = g.matmul(g.rotate(h, rotation, "decode", { kind: "norm", norm }), matrix);
        g.normProject(h, norm, dense);
        return out;
      }),
    );
    return results.slice(1).map((wider, i) => [results[i], wider.subarray(0, results[i].length)]);
  },
};

/** The suite reaches the dense prefill kernels only with cases that are too large for a quick test. */
const DENSE_PREFILL: Case = {
  name: "a small dense matmul at a prefill width",
  tolerance: BF16_ERROR,
  run: (rig) => {
    const [rows, inputs, outputs] = [MAX_VERIFY_ROWS + 3, 128, 36];
    const halves = bf16(rig.random.normals(outputs * inputs));
    const matrix = { data: rig.buffer(halves), outputs, inputs, bits: 16, gateUp: false } as const;
    const x = rig.random.normals(rows * inputs);
    return [rig.evaluate({ rows }, (g, input) => g.denseMatmul(input(x), matrix))];
  },
};

export const ALL_CHECKS: readonly Case[] = [...CASES, SHARED_NORM, DENSE_PREFILL];

function isQuick({ large, kvBits: needed }: Case, kvBits: KvBits): boolean {
  return !large && [undefined, 16, kvBits].includes(needed);
}

/** The small cases of every op. Matmuls are checked in whichever layout the device was opened with. */
export function quickChecks(kvBits: KvBits): readonly Case[] {
  return ALL_CHECKS.filter(
    (entry) => isQuick(entry, kvBits) && (entry.headDim ?? QWEN3_5_HEAD) === QWEN3_5_HEAD,
  );
}

/** Those that a model with attention heads of this size needs besides. */
export function headChecks(kvBits: KvBits, headDim: number): readonly Case[] {
  if (headDim === QWEN3_5_HEAD) return [];
  return ALL_CHECKS.filter((entry) => isQuick(entry, kvBits) && entry.headDim === headDim);
}

export interface Finding {
  readonly name: string;
  readonly passed: boolean;
  /** The figures, or the error that stopped the case. */
  readonly detail: string;
  readonly thrown?: unknown;
}

export function examine(entry: Case, backend: Backend): Finding {
  const { name } = entry;
  try {
    const { error, limit, passed } = checkCase(entry, backend);
    const figure = Number.isFinite(error) ? `error ${error.toExponential(1)}` : "not a number";
    if ("pairs" in entry) return { name, passed, detail: passed ? "same bits" : `bits differ, ${figure}` };
    return { name, passed, detail: `${figure}, limit ${limit.toExponential(0)}` };
  } catch (error) {
    return { name, passed: false, detail: messageOf(error), thrown: error };
  }
}
