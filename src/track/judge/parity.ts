// Shows where each of the engine's paths parts from a golden, and by how much.

import { z } from "zod";
import type { Engine } from "../../engine/engine.ts";
import type { Prediction } from "../../engine/prediction.ts";
import { EngineError } from "../../util/errors.ts";
import { refuseNewer } from "../../util/format-version.ts";
import { checkJson, readJsonFile } from "../../util/json-file.ts";
import { GOLDEN_VERSION } from "../golden.ts";
import { TOP_LOGITS } from "../worker/wire.ts";

const Tokens = z.array(z.int().nonnegative()).min(1);
const Case = z.object({ prompt_tokens: Tokens, expected_tokens: Tokens });
export type ParityCase = z.infer<typeof Case>;

export interface ParityStep {
  readonly golden: number;
  /** With the golden's tokens fed one at a time. */
  readonly stepped: Prediction;
  /** With the same tokens prefilled as one prompt. */
  readonly prefilled: Prediction;
}

/** The first `steps` tokens of a golden's first case. Its lengths and provenance are not checked. */
export function readParityCase(path: string, steps: number): ParityCase {
  const json = readJsonFile(path, z.looseObject({}), "bad_golden");
  refuseNewer(path, json.version, GOLDEN_VERSION, "bad_golden");
  const [first] = checkJson(json, path, z.object({ cases: z.array(Case).min(1) }), "bad_golden").cases;
  const { length } = first.expected_tokens;
  if (length < steps) {
    throw new EngineError(
      "bad_golden",
      `${path} has ${length} tokens, not ${steps}. Pass --steps ${length}.`,
    );
  }
  return { ...first, expected_tokens: first.expected_tokens.slice(0, steps) };
}

export function traceParity(engine: Engine, { prompt_tokens, expected_tokens }: ParityCase): ParityStep[] {
  const readout = { topK: TOP_LOGITS };
  const fed = expected_tokens.slice(0, -1);
  using sequence = engine.open();
  const stepped = [
    engine.prefill(sequence, prompt_tokens, readout),
    ...fed.map((token) => engine.decode([{ sequence, tokens: [token] }], readout)[0][0]),
  ];
  using whole = engine.open();
  const prefilled = engine.score(whole, [...prompt_tokens, ...fed], readout).slice(-expected_tokens.length);
  return expected_tokens.map((golden, i) => ({ golden, stepped: stepped[i], prefilled: prefilled[i] }));
}

export function agrees({ golden, stepped, prefilled }: ParityStep): boolean {
  return stepped.token === golden && prefilled.token === golden;
}

export function parityReport(steps: readonly ParityStep[]): string {
  const rows = steps.map((step, i) => {
    const { token, top } = step.stepped;
    const place = top.findIndex((entry) => entry.token === step.golden);
    const standing =
      place < 0 ? [`>${TOP_LOGITS}`, "-"] : [place + 1, (top[0].logit - top[place].logit).toFixed(4)];
    const lead = (top[0].logit - top[1].logit).toFixed(4);
    return [i, step.golden, token, step.prefilled.token, lead, ...standing, agrees(step) ? "" : "differs"];
  });
  const table = [["step", "golden", "decode", "prefill", "lead", "rank", "behind"], ...rows].map((cells) =>
    cells
      .map((cell) => String(cell).padStart(9))
      .join("")
      .trimEnd(),
  );
  return `${table.join("\n")}\n${steps.filter(agrees).length} of ${steps.length} steps agree with the golden.\n`;
}
