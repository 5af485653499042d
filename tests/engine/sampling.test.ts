import { afterAll, beforeAll, expect, test } from "bun:test";
import { openBackend } from "../../src/backends/open.ts";
import type { Engine } from "../../src/engine/engine.ts";
import { speculativeStep } from "../../src/engine/speculative/step.ts";
import type { Backend } from "../../src/graph/backend.ts";
import "../support/backends.ts";
import { begin, loadTiny, text } from "../support/engine.ts";

let backend: Backend;
let engine: Engine;
beforeAll(() => {
  backend = openBackend({ backend: "cpu", precision: "fast" });
  engine = loadTiny(backend, { maxTentative: 2 }, "mtp");
});
afterAll(() => backend[Symbol.dispose]());

test("penalties count the prompt and the kept output, as the formulas say", () => {
  const settings = { temperature: 0, presencePenalty: -3, frequencyPenalty: 1.5, repetitionPenalty: 0.7 };
  const prompt = text(2, 40);
  const stream = begin(engine, prompt, { drafted: true, sampling: settings });
  using _sequence = stream.sequence;
  const output = [stream.lastToken];
  while (output.length < 30) {
    const [{ tokens, predictions }] = speculativeStep(engine, [{ stream, draft: 2 }], { logits: true });
    for (const [row, token] of tokens.entries()) {
      const scores = Array.from(predictions[row].logits, (logit, id) => {
        const times = output.filter((other) => other === id).length;
        if (times === 0 && !prompt.includes(id)) return logit;
        const repeated = logit > 0 ? logit / settings.repetitionPenalty : logit * settings.repetitionPenalty;
        return repeated - (times > 0 ? settings.presencePenalty + times * settings.frequencyPenalty : 0);
      });
      expect(token).toBe(scores.indexOf(Math.max(...scores)));
      output.push(token);
    }
  }
  expect(new Set(output).size).toBeLessThan(output.length);
});

test.each([1, 2, 7, 64])(
  "a penalty window of %d covers the last tokens of the prompt and the output",
  (penaltyWindow) => {
    const sampling = { temperature: 0, penaltyWindow };
    const all = [...text(2, 40)];
    const best = (logits, sign) => {
      const recent = all.slice(-penaltyWindow);
      const scores = Array.from(logits, (logit, id) => (recent.includes(id) ? logit - sign * 100 : logit));
      return scores.indexOf(Math.max(...scores));
    };
    // A reward makes the choice depend on every token of the window, and repeats tokens, so that drafts are accepted.
    for (const sign of [-1, 1]) {
      all.length = 40;
      const stream = begin(engine, all, {
        drafted: true,
        sampling: { ...sampling, presencePenalty: sign * 100 },
      });
      using _sequence = stream.sequence;
      expect(all.slice(-penaltyWindow).includes(stream.lastToken)).toBe(sign < 0);
      all.push(stream.lastToken);
      while (all.length < 60) {
        const [{ tokens, predictions }] = speculativeStep(
          engine,
          [{ stream, draft: [all.at(-1), all.at(-2)] }],
          {
            logits: true,
          },
        );
        for (const [row, token] of tokens.entries()) {
          expect(token).toBe(best(predictions[row].logits, sign));
          all.push(token);
        }
      }
    }
  },
);

test.each([
  { penaltyWindow: 4, frequencyPenalty: 1 },
  { temperature: -1 },
  { topP: 1.5 },
  { topK: 0.5 },
  { repetitionPenalty: 0 },
  { top_p: 1 },
])("%j is refused by name", (sampling) => {
  expect(() => engine.open({ sampling })).toThrow(Object.keys(sampling)[0]);
});
