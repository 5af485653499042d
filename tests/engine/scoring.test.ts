// A prompt's log-probabilities and the logit bias, on the tiny network.

import { afterAll, beforeAll, expect, spyOn, test } from "bun:test";
import { openBackend } from "../../src/backends/open.ts";
import type { Engine } from "../../src/engine/engine.ts";
import { onEachBackend } from "../support/backends.ts";
import { loadTiny, text } from "../support/engine.ts";
import { coreOn, drain, HOT, run, submit } from "../support/requests.ts";

onEachBackend((options) => {
  if (options.precision !== "exact") return;
  let engine: Engine;
  beforeAll(() => {
    engine = loadTiny(openBackend(options), { slots: 2, context: 256 }, "mtp");
  });
  afterAll(() => engine.backend[Symbol.dispose]());

  test("each token of a prompt is scored as the reply to what precedes it is, and the reply is unchanged", () => {
    const core = coreOn(engine);
    const start = { prompt: text(1, 30), maxTokens: 5, logprobs: 2, sampling: HOT };
    const { tokens, choices } = run(core, start);
    const request = { ...start, prompt: [...start.prompt, ...tokens] };
    const { scores, tokens: reply } = run(core, { ...request, promptLogprobs: true });
    expect(reply).toEqual(run(core, request).tokens);
    expect(scores.map(({ token }) => token)).toEqual(request.prompt);
    expect(scores[0].logprob).toBeNaN();
    // Prefill rounds differently from decoding.
    for (const [i, { logprob }] of choices.entries()) expect(scores[30 + i].logprob).toBeCloseTo(logprob, 1);
    expect(run(core, { ...request, prompt: [5], promptLogprobs: true }).scores).toHaveLength(1);
  });

  test("log-probabilities are the sorted log-softmax of the raw logits, also of a token that is drawn again", () => {
    const request = {
      prompt: text(3, 5),
      maxTokens: 1,
      logprobs: 20,
      sampling: HOT,
      logitBias: new Map([[9, 2]]),
    };
    const { logits } = (() => {
      using sequence = engine.open();
      return engine.prefill(sequence, request.prompt, { logits: true });
    })();
    const total = Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit), 0));
    const all = Array.from(logits, (logit, token) => ({ token, logprob: expect.closeTo(logit - total, 5) }));
    const top = all.toSorted((a, b) => logits[b.token] - logits[a.token]).slice(0, 20);
    expect(run(coreOn(engine), request, { allows: (token) => token === 9 }).choices).toEqual([
      { ...all[9], top },
    ]);
  });

  test("refusals, a bias, penalties and log-probabilities bring no row of logits back from the device", () => {
    using read = spyOn(engine.backend, "read");
    const request = {
      prompt: text(4, 3),
      maxTokens: 4,
      logprobs: 20,
      sampling: HOT,
      logitBias: new Map([[9, 2]]),
    };
    const core = coreOn(engine, { depth: 1 });
    const rules = { allows: (token) => token % 16 === 5, delay: (at) => at % 2 };
    const seen = [true, false].map((promptLogprobs) => submit(core, { ...request, promptLogprobs }, rules));
    drain(core);
    expect(seen.map(({ tokens }) => tokens.map((token) => token % 16))).toEqual(Array(2).fill([5, 5, 5, 5]));
    expect(seen[0].choices).toEqual(seen[1].choices);
    expect(Math.max(...read.mock.calls.map(([, into]) => into.length))).toBeLessThan(engine.config.vocab / 4);
  });

  test("a bias of 0 changes no token, and others force or bar theirs, alone or beside another request", () => {
    const core = coreOn(engine);
    const request = { prompt: text(2, 6), maxTokens: 6, logprobs: 0, sampling: HOT };
    const biased = (...pairs) => ({ ...request, logitBias: new Map(pairs) });
    const plain = run(core, request);
    const [idle, forced] = [submit(core, biased([3, 0])), submit(core, biased([3, 100]))];
    drain(core);
    expect(idle.choices).toEqual(plain.choices);
    expect(forced.tokens).toEqual(Array(6).fill(3));
    expect(forced.choices[0].logprob).toBeLessThan(-1);
    const barred = run(core, biased(...plain.tokens.map((token) => [token, -100])));
    expect(barred.tokens.filter((token) => plain.tokens.includes(token))).toEqual([]);
    const held = run(core, biased([3, 100], [4, 50]), { allows: (token) => token !== 3 });
    expect(held.tokens).toEqual(Array(6).fill(4));
  });
});
