import { expect, test } from "bun:test";
import * as fc from "fast-check";
import { openBackend } from "../../src/backends/open.ts";
import { SETTLE_PERIOD } from "../../src/graph/settling.ts";
import "../support/backends.ts";
import { loadTiny, text } from "../support/engine.ts";
import { toyEngine, toyReply, toyText } from "../support/toy-engine.ts";

/** A copy that writes one row twice is right on one thread, and a race on a GPU. */
const checkCopies = (backend) => (times) => {
  for (const { op } of times.filter(({ op }) => op.kind === "copyRows" && op.to.indices?.buffer)) {
    const rows = backend.read(op.to.indices, new Int32Array(op.count)).filter((row) => row >= 0);
    expect(new Set(rows).size).toBe(rows.length);
  }
};

test("rows that wait in the journal change no bit of a back end that scans row by row, nor of its drafts", () => {
  const [atOnce, waiting] = [{}, { settling: { chunk: 4, lazy: true } }].map((wishes) => {
    using backend = Object.assign(openBackend({ backend: "cpu", precision: "fast" }), wishes);
    const engine = loadTiny(backend, { slots: 2, maxTentative: 1 }, "mtp");
    const sequences = [1, 2].map(() => engine.open({ drafted: true }));
    const drafts = [];
    const readout = { logits: true, onDraft: (trace) => drafts.push(trace), onProfile: checkCopies(backend) };
    for (const [i, rows] of [1, 3, 3].entries())
      engine.prefill(sequences[Math.min(i, 1)], text(rows, rows), readout);
    const steps = [1, 2].map((token) => {
      const entries = sequences.map((sequence) => ({ sequence, tokens: [token], draft: 1 }));
      const predictions = engine.decode(entries, readout);
      sequences[0].truncate(sequences[0].length - 1);
      return predictions;
    });
    return [steps, drafts, sequences.map((sequence) => engine.prefill(sequence, [7], readout))];
  });
  expect(waiting).toEqual(atOnce);
});

test("in a wide batch, every step stores the same share of the states", () => {
  const { engine } = toyEngine({ slots: 2 * SETTLE_PERIOD, maxTentative: 0 });
  const sequences = Array.from({ length: engine.slots }, () => engine.open());
  for (const [i, sequence] of sequences.entries()) engine.prefill(sequence, toyText(i, 1 + 3 * i));
  const stores = Array.from({ length: 3 * SETTLE_PERIOD }, () => {
    engine.decode(sequences.map((sequence) => ({ sequence, tokens: [1] })));
    return sequences.filter(({ progress }) => progress.settled === progress.length).length;
  });
  expect(stores.slice(SETTLE_PERIOD)).toEqual(new Array(2 * SETTLE_PERIOD).fill(2));
});

// The toy throws if a journal overflows, if a state and its KV disagree, or if a prefill breaks a chunk.
test("any mix of prefills, wide steps and rollbacks keeps each sequence's text", () => {
  const move = fc.record({ prefills: fc.boolean(), rows: fc.integer({ min: 1, max: 20 }), back: fc.nat(7) });
  const property = fc.property(fc.array(move, { minLength: 1, maxLength: 30 }), (moves) => {
    const { engine } = toyEngine({ slots: 3 });
    const sequences = [engine.open(), engine.open(), engine.open()];
    const prompt = [];
    for (const [i, { prefills, rows, back }] of moves.entries()) {
      const tokens = toyText(i, prefills ? rows : 1 + (rows % 8));
      const tentative = prefills ? 0 : back % tokens.length;
      if (prefills) for (const sequence of sequences) engine.prefill(sequence, tokens);
      else engine.decode(sequences.map((sequence) => ({ sequence, tokens, tentative })));
      prompt.push(...tokens.slice(0, tokens.length - Math.ceil(tentative / 2)));
      for (const sequence of sequences) sequence.truncate(prompt.length);
    }
    const [wanted] = toyReply({ prompt: [...prompt, 1], maxTokens: 1 });
    expect(sequences.map((sequence) => engine.prefill(sequence, [1]).token)).toEqual([
      wanted,
      wanted,
      wanted,
    ]);
  });
  fc.assert(property, { seed: 1, numRuns: 50 });
});

test("after a window that is wholly kept, the next pass resumes from a free slot unless that may have changed", () => {
  const move = fc.record({
    back: fc.constantFrom(0, 0, 0, 1, 7),
    between: fc.constantFrom("", "", "open", "other"),
  });
  const property = fc.property(fc.array(move, { minLength: 1, maxLength: 12 }), (moves) => {
    const toy = toyEngine({ slots: 3 });
    const { engine } = toy;
    const [sequence, other] = [engine.open(), engine.open()];
    const prompt = [];
    for (const [i, { back, between }] of moves.entries()) {
      engine.decode([{ sequence, tokens: toyText(i, 8), tentative: 7 }]);
      prompt.push(...toyText(i, 8).slice(0, 8 - back));
      sequence.truncate(prompt.length);
      if (between === "other") engine.decode([{ sequence: other, tokens: toyText(99, 8), tentative: 7 }]);
      if (between !== "open") continue;
      using visitor = engine.open();
      engine.backend.write(engine.model.stateOf(visitor.slot, 0)[0], Int32Array.of(1));
    }
    const [[{ token }]] = engine.decode([{ sequence, tokens: [1] }]);
    expect([token]).toEqual(toyReply({ prompt: [...prompt, 1], maxTokens: 1 }));
    expect(toy.resumed).toBe(moves.filter(({ back, between }) => back === 0 && !between).length);
  });
  fc.assert(property, { seed: 1, numRuns: 50 });
});
