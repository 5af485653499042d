import { describe, expect, test } from "bun:test";
import { judge } from "../../src/track/judge/judge.ts";
import { fullGolden, mockWorker, on } from "./support.ts";

const OPTIONS = { caseSteps: 64, decodeSteps: 128, vocab: 5000, strict: true };

function run({ tamper, edit = () => {}, ...options } = {}) {
  const golden = fullGolden();
  edit(golden);
  return judge(mockWorker(tamper), golden, { ...OPTIONS, ...options });
}

/** Makes the runner-up win the first `steps` steps of the case, by `gap`. */
function upset(steps, gap, spoil = () => {}) {
  return on("correctness_step", (reply, { token }) => {
    if (token > 1000 + steps) return;
    const [first, second] = reply.top_logits;
    reply.token = second.token;
    reply.top_logits.splice(0, 2, { ...second, logit: 10 + gap }, first);
    spoil(reply);
  });
}

test("a correct worker passes, and is asked what benchd asks", async () => {
  const worker = mockWorker();
  const golden = fullGolden();
  const verdict = await judge(worker, golden, OPTIONS);
  expect(verdict).toMatchObject({ correctness: "passed", timing: "passed", error: "", peakRamGb: 1.234 });
  expect(verdict.gates.map(({ checkedSteps }) => checkedSteps)).toEqual([64, 1, 10]);
  const [{ prompt_tokens, expected_tokens }] = golden.cases;
  const close = { kind: "phase_diagnostics" };
  const wanted = [
    { kind: "correctness_begin", prompt_tokens },
    ...expected_tokens.slice(0, 63).map((token) => ({ kind: "correctness_step", token })),
    close,
    { kind: "correctness_begin", prompt_tokens: [7] },
    close,
    { kind: "correctness", prompt_tokens, steps: 10 },
    close,
    { kind: "prefill", prompt_tokens: golden.benchmark.prefill_prompt_tokens },
    close,
    { kind: "free_decode_begin", seed_tokens: golden.benchmark.decode_seed_tokens },
    { kind: "free_decode_run", count: 128 },
    close,
  ];
  expect(worker.requests).toEqual(wanted.map((request, i) => ({ id: i + 1, ...request })));
});

test("chatter on stdout is skipped, and whole floats may have a fraction", async () => {
  const tamper = (reply) => [
    "loading...",
    "",
    `  ${JSON.stringify(reply).replace(/("logit":\d+)/g, "$1.0")}`,
  ];
  expect(await run({ tamper })).toMatchObject({ timing: "passed", error: "" });
});

describe("a case", () => {
  test("passes with 6 unaccepted steps of 64", async () => {
    const verdict = await run({ tamper: upset(6, 1) });
    expect(verdict.correctness).toBe("passed");
    expect(verdict.gates[0].mismatches).toHaveLength(6);
  });

  test("fails with 7, and the window is still timed, unchecked", async () => {
    const edit = (golden) => golden.benchmark.expected_decode_tokens.fill(0);
    const verdict = await run({ tamper: upset(7, 1), edit });
    expect(verdict).toMatchObject({
      correctness: "failed",
      mismatch: { name: "case", step: 1, expected: 1002, actual: 1003 },
      error: expect.stringContaining("7 of its 64 steps differ"),
    });
    expect(verdict.measured.run.tokens).toHaveLength(128);
  });

  test("accepts a tie within 1e-6 and no wider", async () => {
    expect((await run({ tamper: upset(63, 9e-7) })).gates[0].mismatches).toEqual([]);
    expect((await run({ tamper: upset(63, 2e-6) })).correctness).toBe("failed");
  });

  test.each([
    ["unsorted", ({ top_logits }) => top_logits.push(...top_logits.splice(5, 1))],
    [
      "sorted with the higher id first on a tie",
      ({ top_logits }) => Object.assign(top_logits[0], { logit: 10 }),
    ],
    ["not distinct", ({ top_logits }) => Object.assign(top_logits[7], { token: top_logits[6].token })],
    ["outside the vocabulary", ({ top_logits }) => Object.assign(top_logits[7], { token: 5000 })],
    ["not led by the token", (reply) => Object.assign(reply, { token: 0 })],
  ])("gives no tie allowance to a list that is %s", async (_name, spoil) => {
    expect((await run({ tamper: upset(63, 9e-7, spoil) })).correctness).toBe("failed");
  });
});

describe("the gates", () => {
  test.each([
    [{ expected_token: 10 }, "failed"],
    [{ expected_token: 10, accepted_tokens: [3, 8] }, "passed"],
    [{ expected_token: 10, max_expected_rank: 3 }, "failed"],
    [{ expected_token: 10, max_expected_rank: 3, max_top_logit_delta: 2 }, "passed"],
    [{ expected_token: 10, max_expected_rank: 2, max_top_logit_delta: 2 }, "failed"],
    [{ expected_token: 10, max_expected_rank: 3, max_top_logit_delta: 1.9 }, "failed"],
    [{ expected_token: 99, max_expected_rank: 8, max_top_logit_delta: 99 }, "failed"],
  ])("an anchor with %j has %s", async (fields, state) => {
    const edit = (golden) => Object.assign(golden.correctness_gates.anchors[0], fields);
    expect((await run({ edit })).correctness).toBe(state);
  });

  test.each([
    [undefined, true, "failed"],
    [6, true, "failed"],
    [5, true, "passed"],
    [undefined, false, "passed"],
  ])("a free run that differs at step 5, prefix %p, strict %p, has %s", async (prefix, strict, state) => {
    const edit = ({ correctness_gates: { free_run } }) => {
      free_run[0].expected_tokens[5] = 0;
      free_run[0].exact_prefix_tokens = prefix;
    };
    expect((await run({ edit, strict })).correctness).toBe(state);
  });
});

describe("the window has no tolerance", () => {
  test.each([
    ["timed prefill", 0, on("prefill", { token: 4 })],
    ["timed seed", 0, on("free_decode_begin", { seed_token: 4 })],
    ["timed decode", 127, on("free_decode_run", ({ tokens }) => void tokens.fill(4, -1))],
  ])("%s", async (name, step, tamper) => {
    const mismatch = { name, step, actual: 4 };
    expect(await run({ tamper })).toMatchObject({ correctness: "passed", timing: "failed", mismatch });
  });

  test("without a benchmark block it comes from the first case", async () => {
    const edit = (golden) => {
      golden.benchmark = undefined;
      golden.cases[0].expected_tokens[128] = 0;
    };
    expect((await run({ edit })).mismatch).toEqual({
      name: "timed decode",
      step: 127,
      expected: 0,
      actual: 1129,
    });
  });
});

test.each([
  ["hello", { id: 1 }, "the id 1, not 0"],
  ["hello", { ok: false, error: "busy" }, "busy"],
  ["hello", { nonce: "" }, "no nonce"],
  ["hello", { protocol_version: 2 }, "protocol_version is 2"],
  ["hello", { capabilities: undefined }, "lack free_run_decode"],
  ["hello", { resident_weights: "weights" }, "resident_weights"],
  ["hello", { expert_stats: { expert_cache_hits: 0 } }, "expert_stats.expert_cache_misses"],
  ["prefill", { nonce: "other" }, "nonce"],
  ["prefill", { nonce: undefined }, "nonce"],
  ["prefill", { id: 1 }, "has the id 1"],
  ["prefill", { ok: false, error: "out of memory" }, "out of memory"],
  ["prefill", { milliseconds: 3 }, "milliseconds"],
  ["prefill", { token: undefined }, "has no token"],
  ["prefill", { token: null }, "token"],
  ["prefill", { token: 1.5 }, "token"],
  ["prefill", (reply) => [JSON.stringify(reply).replace(/}$/, ".0}")], "written as 2001.0"],
  ["prefill", () => ["{broken"], "does not decode"],
  ["prefill", () => [{ bytes: 2e7 }], "20000000 bytes"],
  ["correctness_step", { top_logits: undefined }, "has no top_logits"],
  ["correctness_step", ({ top_logits }) => void top_logits.pop(), "top_logits"],
  ["correctness_step", ({ top_logits }) => void Object.assign(top_logits[0], { text: "a" }), '"text"'],
  ["correctness", ({ tokens }) => void tokens.pop(), "9 tokens, not 10"],
  ["free_decode_begin", { seed_token: undefined }, "has no seed_token"],
  ["free_decode_begin", { effective_spec: { mode: "serial", depth: 0 } }, "effective_spec"],
  ["free_decode_run", ({ tokens }) => void tokens.pop(), "the length of tokens is 127"],
  ["free_decode_run", { acceptance_lengths: [127] }, "the sum of acceptance_lengths is 127"],
  ["free_decode_run", { acceptance_lengths: [129, -1] }, "acceptance_lengths[1]"],
  ["free_decode_run", { acceptance_lengths: [128] }, "completed_work is 33 for a phase of 2"],
  ["free_decode_run", { committed_total: 129 }, "committed_total is 129"],
  ["free_decode_run", { drafted_total: undefined }, "has no drafted_total"],
  ["free_decode_run", { drafted_total: 95 }, "accepted_total is 96"],
  ["free_decode_run", { verify_replay_disagreements: 33 }, "only 32 drafts"],
  ["phase_diagnostics", { completed_work: undefined }, "has no completed_work"],
  ["phase_diagnostics", { completed_work: 63 }, "completed_work is 63 for a phase of 64"],
  ["phase_diagnostics", { cache_memory: 4096 }, "cache_memory is 4096"],
])("a bad %s reply ends the run (%#)", async (kind, change, reason) => {
  const verdict = await run({ tamper: on(kind, change) });
  expect(verdict.error).toContain(reason);
  expect(verdict.timing).not.toBe("passed");
  expect(verdict.measured).toBeUndefined();
});
