import { afterAll, beforeAll, expect, test } from "bun:test";
import { openBackend } from "../../src/backends/open.ts";
import type { Engine } from "../../src/engine/engine.ts";
import { round } from "../../src/engine/speculative/round.ts";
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
  const output = [stream.anchor];
  while (output.length < 30) {
    const [{ tokens, predictions }] = round(engine, [{ stream, draft: 2 }], { logits: true });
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

test.each([{ temperature: -1 }, { topP: 1.5 }, { topK: 0.5 }, { repetitionPenalty: 0 }, { top_p: 1 }])(
  "%j is refused by name",
  (sampling) => {
    expect(() => engine.open({ sampling })).toThrow(Object.keys(sampling)[0]);
  },
);
