// Holds an engine to the logits that an outside implementation recorded for a checkpoint.

import { join } from "node:path";
import { z } from "zod";
import type { Engine } from "../../src/engine/engine.ts";
import type { Prediction } from "../../src/engine/prediction.ts";
import { concat } from "../../src/graph/conformance/case.ts";
import type { Precision } from "../../src/graph/tensor.ts";
import { readJsonFile } from "../../src/util/json-file.ts";
import { SafetensorsFile } from "../../src/weights/safetensors/file.ts";

/** The largest absolute logit error: for F16 activations and cache, and for 8-bit activations. */
export const LOGIT_LIMITS: Readonly<Record<Precision, number>> = { exact: 0.03, fast: 0.5 };

export const Tokens = z.array(z.int().nonnegative()).min(1);
const Expected = z.object({
  cases: z.array(z.object({ name: z.string(), prompt: Tokens, generated: Tokens })).min(1),
});

export interface CaseResult {
  readonly name: string;
  readonly largestError: number;
  /** Recorded greedy tokens that the engine would not have chosen, out of `tokens`. */
  readonly changed: number;
  readonly tokens: number;
  readonly passed: boolean;
}

/** Between the predictions' logits and `wanted`, which has as many rows. NaN if it does not. */
export function largestDifference(rows: readonly Prediction[], wanted: Float32Array): number {
  const got = concat(rows.map(({ logits }) => logits as Float32Array));
  if (got.length !== wanted.length) return Number.NaN;
  return got.reduce((largest, logit, i) => Math.max(largest, Math.abs(logit - wanted[i])), 0);
}

/** Feeds each case's recorded tokens back in. `recording` holds expected.json and expected.safetensors. */
export function checkTarget(engine: Engine, recording: string): CaseResult[] {
  const { cases } = readJsonFile(join(recording, "expected.json"), Expected, "bad_golden");
  using arrays = new SafetensorsFile(join(recording, "expected.safetensors"));
  const { precision } = engine.backend;
  return cases.map(({ name, prompt, generated }) => {
    using sequence = engine.open();
    const rows = [
      engine.prefill(sequence, prompt, { logits: true }),
      ...generated.map((token) => engine.decode([{ sequence, tokens: [token] }], { logits: true })[0][0]),
    ];
    const largestError = largestDifference(rows, arrays.floats(`${name}.logits`));
    const changed = generated.filter((token, row) => rows[row].token !== token).length;
    const passed = largestError <= LOGIT_LIMITS[precision] && (precision === "fast" || changed === 0);
    return { name, largestError, changed, tokens: generated.length, passed };
  });
}
