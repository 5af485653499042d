import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import * as fc from "fast-check";
import { openBackend } from "../../src/backends/open.ts";
import type { Engine } from "../../src/engine/engine.ts";
import { freeRun, speculativeStep } from "../../src/engine/speculative/step.ts";
import type { Backend } from "../../src/graph/backend.ts";
import { KV_BLOCK, kvBlockBytes } from "../../src/graph/ops.ts";
import { isEmulated, onEachBackend } from "../support/backends.ts";
import { begin, loadTiny, nextLogits, text } from "../support/engine.ts";

const LOGITS = { logits: true };

onEachBackend((options) => {
  let backend: Backend;
  let engine: Engine;
  beforeAll(() => {
    backend = openBackend(options);
    engine = loadTiny(backend, { slots: 4, maxTentative: 16 });
  });
  afterAll(() => backend[Symbol.dispose]());

  test("drafted and batched rounds give the serial tokens, and leave the serial state", () => {
    const prompts = [text(1, 5), text(2, 60), text(3, 1)];
    const serial = prompts.map((prompt) => {
      const stream = begin(engine, prompt);
      using sequence = stream.sequence;
      const rows = [];
      for (let i = 0; i < 70; i++) {
        rows.push(engine.decode([{ sequence, tokens: [stream.lastToken] }], LOGITS)[0][0]);
        stream.lastToken = rows[i].token;
      }
      return rows;
    });
    const guess = fc.record({ depth: fc.nat(16), right: fc.nat(16) });
    const schedule = fc.array(fc.array(guess, { minLength: 1, maxLength: 3 }), {
      minLength: 1,
      maxLength: 3,
    });
    const property = fc.property(schedule, (rounds) => {
      using open = new DisposableStack();
      const streams = prompts.map((prompt) => ({ ...begin(engine, prompt), done: 0 }));
      for (const { sequence } of streams) open.use(sequence);
      for (const guesses of rounds) {
        const truth = (i, count) =>
          serial[i].slice(streams[i].done, streams[i].done + count).map((row) => row.token);
        const turns = guesses.map(({ depth, right }, i) => ({
          stream: streams[i],
          draft: truth(i, depth).map((token, at) => (at === right ? token ^ 1 : token)),
        }));
        for (const [i, { tokens: emitted }] of speculativeStep(engine, turns).entries()) {
          expect(emitted).toEqual(truth(i, Math.min(guesses[i].depth, guesses[i].right) + 1));
          streams[i].done += emitted.length;
        }
      }
      for (const [i, stream] of streams.entries())
        expect(nextLogits(engine, stream)).toEqual(serial[i][stream.done].logits);
    });
    fc.assert(property, { seed: 1, numRuns: isEmulated(options) ? 4 : 8 });
  });

  test("a pass of 64 rows over four sequences gives each the bits that it gets alone", () => {
    const texts = [text(4, 40), text(5, 1), text(6, 16), text(7, 7)];
    const alone = texts.map((tokens) => {
      using sequence = engine.open();
      return tokens.map((token) => engine.decode([{ sequence, tokens: [token] }], LOGITS)[0][0]);
    });
    using open = new DisposableStack();
    const batch = texts.map((tokens) => ({ sequence: open.use(engine.open()), tokens }));
    expect(engine.decode(batch, LOGITS)).toEqual(alone);
  });

  test("a prompt gives the same bits however it is divided", () => {
    const prompt = text(8, backend.prefillRows + 9);
    const [whole, divided] = [[0], [0, 1, 70]].map((starts) => {
      using sequence = engine.open();
      return starts
        .map((start, i) => engine.prefill(sequence, prompt.slice(start, starts[i + 1]), LOGITS))
        .at(-1);
    });
    expect(divided).toEqual(whole);
  });

  test("the top tokens are the sorted head of the logits, at every scored position", () => {
    using sequence = engine.open();
    const rows = engine.score(sequence, text(9, 6), { topK: 8, logits: true });
    expect(rows).toHaveLength(6);
    for (const { top, logits } of rows) {
      const sorted = Array.from(logits, (logit, token) => ({ token, logit })).sort(
        (a, b) => b.logit - a.logit,
      );
      expect(top).toEqual(sorted.slice(0, 8));
    }
  });

  test("a KV cache that grows under two sequences changes no result", () => {
    const results = [engine, loadTiny(backend, { slots: 2, context: 1 })].map((model) => {
      const streams = [begin(model, text(10, 62)), begin(model, text(11, 3))];
      using _first = streams[0].sequence;
      using _second = streams[1].sequence;
      return streams.map((stream) => [
        freeRun(model, stream, 4).map(({ predictions }) => predictions),
        nextLogits(model, stream),
      ]);
    });
    expect(results[1]).toEqual(results[0]);
  });
});

describe("refusals", () => {
  let backend: Backend;
  let engine: Engine;
  beforeAll(() => {
    backend = openBackend({ backend: "cpu", precision: "exact" });
    engine = loadTiny(backend, {
      slots: 2,
      maxTentative: 2,
      kvBytes: 2 * kvBlockBytes({ kvHeads: 2, headDim: 256 }),
    });
  });
  afterAll(() => backend[Symbol.dispose]());

  test.each([
    ["an empty prompt", (sequence) => engine.prefill(sequence, []), /no tokens/],
    ["a token past the vocabulary", (sequence) => engine.prefill(sequence, [1, 1024]), /1024 at position 1/],
    [
      "a fractional token",
      (sequence) => engine.decode([{ sequence, tokens: [0.5] }]),
      /outside the vocabulary/,
    ],
    ["65 rows", (sequence) => engine.decode([{ sequence, tokens: text(1, 65) }]), /1 to 64 tokens of a/],
    [
      "257 rows",
      (sequence) => engine.decode([64, 64, 64, 64, 1].map((rows) => ({ sequence, tokens: text(1, rows) }))),
      /1 to 256 tokens, not 257/,
    ],
    ["too large a top-k", (sequence) => engine.prefill(sequence, [1], { topK: 65 }), /1 to 64/],
    [
      "too long a draft",
      (sequence) => engine.decode([{ sequence, tokens: text(1, 4), tentative: 3 }]),
      /0 to 2/,
    ],
    ["taking back a settled token", (sequence) => sequence.truncate(2), /3 to 3 tokens/],
    ["the model's context", (sequence) => engine.reserve(sequence, 262142), /context of 262144/],
    ["the KV budget", (sequence) => engine.prefill(sequence, text(1, 2 * KV_BLOCK)), /room for 128/],
    [
      "a sequence twice",
      (sequence) => engine.decode([1, 2].map((t) => ({ sequence, tokens: [t] }))),
      /one entry/,
    ],
  ])("%s leaves the sequence as it was", (_, act, message) => {
    const [tried, untouched] = [begin(engine, [5, 6, 7]), begin(engine, [5, 6, 7])];
    using _tried = tried.sequence;
    const wanted = nextLogits(engine, untouched);
    untouched.sequence[Symbol.dispose]();
    expect(() => act(tried.sequence)).toThrow(message);
    expect(nextLogits(engine, tried)).toEqual(wanted);
  });

  test("slots run out, and a closed sequence cannot touch its successor", () => {
    const closed = engine.open();
    closed[Symbol.dispose]();
    using _first = engine.open();
    using _second = engine.open();
    closed[Symbol.dispose]();
    expect(() => engine.open()).toThrow(/2 sequence slots/);
    expect(() => engine.prefill(closed, [1])).toThrow(/closed/);
  });
});
