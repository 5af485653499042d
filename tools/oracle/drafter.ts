// Holds a drafter to the rounds that an outside implementation recorded. The engine drafts,
// verifies and rolls back by itself, and must arrive at the same rounds. Only if one differs is the recorded
// text put back, so that the later rounds can still be compared.

import { join } from "node:path";
import { z } from "zod";
import type { Engine } from "../../src/engine/engine.ts";
import { speculativeStep } from "../../src/engine/speculative/step.ts";
import { concat } from "../../src/graph/conformance/case.ts";
import { readJsonFile } from "../../src/util/json-file.ts";
import { SafetensorsFile } from "../../src/weights/safetensors/file.ts";
import { LOGIT_LIMITS, largestDifference, Tokens } from "./target.ts";

/**
 * Relative RMS error of a round's hidden states. The oracles state it for 16-bit activations, and give none
 * for a drafter that reads an 8-bit target's states. There the drafts must still be identical.
 */
export const HIDDEN_LIMIT = 0.06;

const Expected = z.object({
  cases: z
    .array(
      z.object({
        name: z.string(),
        prompt: Tokens,
        depth: z.int().positive(),
        rounds: z.array(z.object({ anchor: z.int(), drafts: Tokens, emitted: Tokens })).min(1),
      }),
    )
    .min(1),
});

export interface DrafterResult {
  readonly name: string;
  readonly hiddenError: number;
  /** Of the target's logits in the verify passes, which after the first round tests the rollback. */
  readonly verifyError: number;
  readonly rightRounds: number;
  readonly rounds: number;
  readonly passed: boolean;
}

function relativeRms(got: Float32Array, wanted: Float32Array): number {
  const squares = (term: (i: number) => number): number =>
    wanted.reduce((sum, _, i) => sum + term(i) ** 2, 0);
  return Math.sqrt(squares((i) => got[i] - wanted[i]) / squares((i) => wanted[i]));
}

export function checkDrafter(engine: Engine, recording: string): DrafterResult[] {
  const { cases } = readJsonFile(join(recording, "expected.json"), Expected, "bad_golden");
  using arrays = new SafetensorsFile(join(recording, "expected.safetensors"));
  const { precision } = engine.backend;
  return cases.map(({ name, prompt, depth, rounds }) => {
    using sequence = engine.open({ drafted: true });
    const stream = { sequence, lastToken: engine.prefill(sequence, prompt).token };
    let [hiddenError, verifyError, rightRounds] = [0, 0, 0];
    for (const [index, wanted] of rounds.entries()) {
      const array = (part: string): Float32Array => arrays.floats(`${name}.round${index}.${part}`);
      const [lastToken, start] = [stream.lastToken, sequence.length];
      stream.lastToken = wanted.anchor;
      const [{ drafts, tokens, predictions }] = speculativeStep(engine, [{ stream, draft: depth }], {
        logits: true,
        onDraft: (trace) => {
          const hidden = concat(trace.map((step) => step.hidden));
          hiddenError = Math.max(hiddenError, relativeRms(hidden, array("hidden")));
        },
      });
      verifyError = Math.max(verifyError, largestDifference(predictions, array("verify_logits")));
      // 8-bit activations may change one of the target's tokens, and the target's oracle allows for that.
      const sameText = lastToken === wanted.anchor && Bun.deepEquals(tokens, wanted.emitted);
      if (Bun.deepEquals(drafts, wanted.drafts) && (sameText || precision === "fast")) rightRounds++;
      if (sequence.length !== start + wanted.emitted.length) {
        sequence.truncate(Math.min(sequence.length, start + wanted.emitted.length));
        const missing = [wanted.anchor, ...wanted.emitted].slice(sequence.length - start, -1);
        if (missing.length > 0) engine.decode([{ sequence, tokens: missing }]);
      }
    }
    const passed =
      rightRounds === rounds.length &&
      (precision === "fast" || hiddenError <= HIDDEN_LIMIT) &&
      verifyError <= LOGIT_LIMITS[precision];
    return { name, hiddenError, verifyError, rightRounds, rounds: rounds.length, passed };
  });
}
