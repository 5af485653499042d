import { describe, expect, spyOn, test } from "bun:test";
import * as fc from "fast-check";
import { warmUp } from "../../src/track/worker/warm-up.ts";
import { Reply } from "../../src/track/worker/wire.ts";
import { CONTEXT, connect, openEngine, VOCAB } from "./support.ts";

const engine = openEngine();
const PROMPT = [5, 900, 17, 4000, 33];

/** The greedy continuation, straight from the engine. */
function continuation(prompt, count) {
  using sequence = engine.open();
  const tokens = [engine.prefill(sequence, prompt).token];
  while (tokens.length < count)
    tokens.push(engine.decode([{ sequence, tokens: tokens.slice(-1) }])[0][0].token);
  return tokens;
}

test("the hello advertises the free run only under v1.1, with a new nonce each time", () => {
  using plain = connect(engine, false);
  using speculative = connect(engine);
  expect(speculative.hello).toMatchObject({
    id: 0,
    ok: true,
    protocol_version: 1,
    backend: "cpu",
    capabilities: ["free_run_decode"],
    spec_modes: ["serial"],
  });
  expect(plain.hello).not.toContainAnyKeys(["capabilities", "spec_modes", "max_batch_size"]);
  expect(plain.hello.nonce).not.toBe(speculative.hello.nonce);
});

test("every kind gives the engine's greedy tokens", () => {
  const tokens = continuation(PROMPT, 7);
  expect(new Set(tokens).size).toBeGreaterThan(3);
  using worker = connect(engine);
  const stepThrough = (kind) => tokens.slice(0, -1).map((token) => worker.ask(kind, { token }).token);

  expect(worker.ask("prefill", { prompt_tokens: PROMPT }).token).toBe(tokens[0]);
  expect(stepThrough("decode_step")).toEqual(tokens.slice(1));
  expect(worker.ask("decode_begin", { seed_tokens: PROMPT }).seed_token).toBe(tokens[0]);
  expect(stepThrough("decode_step")).toEqual(tokens.slice(1));
  expect(worker.ask("correctness_begin", { prompt_tokens: PROMPT }).token).toBe(tokens[0]);
  expect(stepThrough("correctness_step")).toEqual(tokens.slice(1));
  expect(worker.ask("correctness", { prompt_tokens: PROMPT, steps: 7 }).tokens).toEqual(tokens);
  expect(worker.ask("correctness", { prompt_tokens: PROMPT, steps: 1 }).tokens).toEqual([tokens[0]]);
  expect(worker.ask("free_decode_begin", { seed_tokens: PROMPT }).seed_token).toBe(tokens[0]);
  expect(worker.ask("free_decode_run", { count: 4 })).toMatchObject({
    tokens: tokens.slice(1, 5),
    acceptance_lengths: [1, 1, 1, 1],
    committed_total: 4,
    drafted_total: 0,
    accepted_total: 0,
  });
  expect(worker.ask("free_decode_run", { count: 2 }).tokens).toEqual(tokens.slice(5));
});

test("top_logits are the eight largest raw logits, falling", () => {
  const logits = (() => {
    using sequence = engine.open();
    return [...engine.prefill(sequence, PROMPT, { logits: true }).logits];
  })();
  const best = logits.map((logit, token) => ({ token, logit })).sort((a, b) => b.logit - a.logit);
  using worker = connect(engine);
  expect(worker.ask("correctness_begin", { prompt_tokens: PROMPT }).top_logits).toEqual(best.slice(0, 8));
});

test("a repeated prompt is computed again, from an empty sequence", () => {
  using worker = connect(engine);
  const prefill = engine.prefill.bind(engine);
  const reads = [];
  const spy = spyOn(engine, "prefill").mockImplementation((sequence, tokens, readout) => {
    reads.push([sequence.length, tokens.length]);
    return prefill(sequence, tokens, readout);
  });
  worker.ask("prefill", { prompt_tokens: PROMPT });
  worker.ask("prefill", { prompt_tokens: PROMPT });
  worker.ask("free_decode_begin", { seed_tokens: PROMPT });
  spy.mockRestore();
  expect(reads).toEqual(Array(3).fill([0, PROMPT.length]));
});

test("effective_spec is echoed by decode_begin only when spec was sent", () => {
  using worker = connect(engine);
  const spec = { mode: "serial" };
  expect(worker.ask("decode_begin", { seed_tokens: [1] })).not.toContainKey("effective_spec");
  expect(worker.ask("decode_begin", { seed_tokens: [1], spec }).effective_spec).toEqual(spec);
  expect(worker.ask("free_decode_begin", { seed_tokens: [1] }).effective_spec).toEqual(spec);
});

test("the context can be filled to its last position and no further", () => {
  using worker = connect(engine);
  const prompt_tokens = Array(CONTEXT - 1).fill(7);
  expect(worker.ask("correctness", { prompt_tokens, steps: 2 }).tokens).toHaveLength(2);
  worker.ask("prefill", { prompt_tokens });
  expect(worker.ask("decode_step", { token: 1 }).ok).toBe(true);
  expect(worker.ask("decode_step", { token: 1 }).error).toContain(`${CONTEXT + 1} tokens`);
});

describe("a refused request computes nothing, drops both states and leaves the worker serving", () => {
  const request = (kind, fields) => JSON.stringify({ id: 9, kind, ...fields });
  const begin = (spec) => request("free_decode_begin", { seed_tokens: [1], spec });
  test.each([
    ["broken JSON", '{"id":9,', -1, "not JSON"],
    ["an array", "[1]", -1, "not a request"],
    ["no id", '{"kind":"phase_diagnostics"}', -1, "id"],
    ["an unknown kind", request("shutdown"), -1, "kind"],
    ["an unknown key", request("phase_diagnostics", { depth: 1 }), -1, "depth"],
    ["a fraction", request("prefill", { prompt_tokens: [1, 2.5] }), -1, "prompt_tokens[1]"],
    ["a string for a token", request("decode_step", { token: "1" }), -1, "token"],
    ["an overlong line", { bytes: 2e7 }, -1, "20000000 bytes"],
    ["a missing field", request("prefill"), 9, "needs prompt_tokens"],
    ["an empty prompt", request("prefill", { prompt_tokens: [] }), 9, "no tokens"],
    ["an empty seed", request("free_decode_begin", { seed_tokens: [] }), 9, "no tokens"],
    ["a token past the end", request("prefill", { prompt_tokens: [1, VOCAB] }), 9, `Token ${VOCAB}`],
    ["a negative token", request("correctness_step", { token: -1 }), 9, "Token -1"],
    ["no steps", request("correctness", { prompt_tokens: [1], steps: 0 }), 9, "steps is 0"],
    ["a negative count", request("free_decode_run", { count: -1 }), 9, "count is -1"],
    ["an overlong prompt", request("prefill", { prompt_tokens: Array(CONTEXT + 1).fill(1) }), 9, "context"],
    ["too many steps", request("correctness", { prompt_tokens: [1, 2], steps: CONTEXT }), 9, "context"],
    ["an overlong run", request("free_decode_run", { count: 2 ** 40 }), 9, "context"],
    ["a mode with no drafter", begin({ mode: "mtp", mtp: { depth: 2 } }), 9, '"mtp"'],
    ["a block of another mode", begin({ mode: "serial", mtp: { depth: 2 } }), 9, "no mtp block"],
    ["spec on a prefill", request("prefill", { prompt_tokens: [1], spec: { mode: "serial" } }), 9, "no spec"],
    ["several streams", request("free_decode_begin", { seed_tokens_by_stream: [[1]] }), 9, "one stream"],
    ["a cohort replay", request("cohort_reference_replay"), 9, "not served"],
  ])("%s", (_name, line, id, reason) => {
    const [first] = continuation(PROMPT, 1);
    using worker = connect(engine);
    worker.ask("decode_begin", { seed_tokens: [1] });
    worker.ask("free_decode_begin", { seed_tokens: [1] });
    // Every forward begins by writing its tokens to the device.
    const writes = spyOn(engine.backend, "write");
    const reply = worker.send(line);
    const computed = writes.mock.calls.length;
    writes.mockRestore();

    expect(reply).toEqual({
      id,
      nonce: worker.hello.nonce,
      ok: false,
      error: expect.stringContaining(reason),
    });
    expect(computed).toBe(0);
    expect(worker.ask("free_decode_run", { count: 1 }).error).toContain("No free run is open");
    expect(worker.ask("decode_step", { token: 1 }).error).toContain("No sequence is open");
    expect(worker.ask("prefill", { prompt_tokens: PROMPT }).token).toBe(first);
  });
});

test("without v1.1, spec and the free run are refused", () => {
  using worker = connect(engine, false);
  const replies = [
    worker.ask("free_decode_begin", { seed_tokens: [1] }),
    worker.ask("free_decode_run", { count: 1 }),
    worker.ask("decode_begin", { seed_tokens: [1], spec: { mode: "serial" } }),
  ];
  for (const { error } of replies) expect(error).toContain("--speculative-protocol v1.1");
  expect(worker.ask("decode_begin", { seed_tokens: [1] }).ok).toBe(true);
});

test("any order of requests follows the state machine and its counter", () => {
  const prompts = [[3, 1, 4], [15, 92], [653]];
  const expected = prompts.map((prompt) => continuation(prompt, 32));
  const kinds = fc.constantFrom(
    ...["prefill", "decode_begin", "correctness_begin", "free_decode_begin", "correctness"],
    ...["decode_step", "correctness_step", "free_decode_run", "decode_step", "free_decode_run"],
    ...["phase_diagnostics", "nonsense"],
  );
  const moves = fc.array(fc.tuple(kinds, fc.nat(2), fc.integer({ min: 1, max: 2 })), {
    minLength: 8,
    maxLength: 14,
  });
  const property = fc.property(moves, (script) => {
    using worker = connect(engine);
    // A state is the tokens that it has yet to give, after the one that it gave last.
    let stepping: number[] | undefined;
    let running: number[] | undefined;
    let work = 0;
    for (const [kind, which, count] of [...script, ["phase_diagnostics", 0, 0]]) {
      const [prompt, tokens] = [prompts[which], expected[which]];
      let fields = {};
      let wanted: object | undefined;
      if (kind === "prefill" || kind === "correctness_begin") {
        [fields, wanted, stepping] = [{ prompt_tokens: prompt }, { token: tokens[0] }, tokens];
        work += kind === "prefill" ? 0 : 1;
      } else if (kind === "decode_begin" || kind === "free_decode_begin") {
        [fields, wanted] = [{ seed_tokens: prompt }, { seed_token: tokens[0] }];
        if (kind === "decode_begin") stepping = tokens;
        else running = tokens;
        work++;
      } else if (kind === "correctness") {
        [fields, wanted] = [{ prompt_tokens: prompt, steps: count }, { tokens: tokens.slice(0, count) }];
      } else if (kind.endsWith("_step")) {
        fields = { token: stepping?.[0] ?? 0 };
        stepping = stepping?.slice(1);
        wanted = stepping && { token: stepping[0] };
        work += stepping ? 1 : 0;
      } else if (kind === "free_decode_run") {
        fields = { count };
        wanted = running && { tokens: running.slice(1, 1 + count) };
        running = running?.slice(count);
        work += running ? count : 0;
      } else if (kind === "phase_diagnostics") {
        wanted = { completed_work: work, cache_memory: 0 };
        work = 0;
      }
      if (!wanted || kind === "phase_diagnostics") [stepping, running] = [];
      const reply = Reply.parse(worker.ask(kind, fields));
      expect(reply).toMatchObject({ nonce: worker.hello.nonce, ok: Boolean(wanted), ...wanted });
    }
  });
  fc.assert(property, { seed: 2, numRuns: 40 });
});

describe("the warm-up", () => {
  const cold = openEngine();

  test("records what a timed window of that length needs, and frees its slots", () => {
    warmUp(cold, 40, 2);
    const compile = spyOn(cold.backend, "compile");
    using worker = connect(cold);
    const prompt = Array(40).fill(9);
    const replies = [
      worker.ask("prefill", { prompt_tokens: prompt }),
      worker.ask("free_decode_begin", { seed_tokens: prompt }),
      worker.ask("free_decode_run", { count: 30 }),
    ];
    expect(compile).not.toHaveBeenCalled();
    expect(worker.ask("correctness", { prompt_tokens: [1], steps: 1 }).ok).toBe(true);
    expect(replies.map(({ ok }) => ok)).toEqual([true, true, true]);
  });

  test("shortens a prompt that does not fit", () => {
    const prefill = spyOn(cold, "prefill");
    warmUp(cold, 512, 8);
    expect(prefill.mock.calls.map(([, tokens]) => tokens.length)).toEqual([CONTEXT - 8]);
  });
});
