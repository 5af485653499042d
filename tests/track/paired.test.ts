import { describe, expect, spyOn, test } from "bun:test";
import { compositeOf } from "../../src/track/judge/composite.ts";
import { judgePaired } from "../../src/track/ranked/paired.ts";
import { calibrationOf, fullGolden, mockWorker, on, steadyBand, TRACK } from "./support.ts";

const FIRST_DECODED = 3002;
const DRAFTING = { mode: "mtp", depth: 3 };

/** Runs mock legs, and notes in `events` each leg's life and each wait for the machine. */
async function run({ control, candidate, track, ...options } = {}) {
  const events = [];
  const workers = [];
  const leg = (name, tamper) => async () => {
    events.push(name);
    workers.push(mockWorker(tamper));
    return { ...workers.at(-1), [Symbol.asyncDispose]: async () => events.push("end") };
  };
  const verdict = await judgePaired({
    ...{ caseSteps: 64, decodeSteps: 128, vocab: 5000, floors: false, drafting: DRAFTING },
    track: { ...TRACK, ...track },
    prompts: ["a", "b"].map((name) => ({ name, control: fullGolden(), candidate: fullGolden() })),
    control: leg("control", control),
    candidate: leg("candidate", candidate),
    settle: async () => events.push("settle"),
    ...options,
  });
  expect(events.filter((event) => event !== "settle").join(" ")).toMatch(/^((control|candidate) end ?)+$/);
  return { ...verdict, events, workers };
}

/** A candidate that takes the mock model's choice number `rank` at each of the first `steps` steps. */
function straying(steps, rank = 2) {
  return on("free_decode_run", ({ tokens }) => {
    for (const i of tokens.keys()) tokens[i] += (rank - 1) * Math.min(i + 1, steps);
  });
}

/** A reference whose logits lie `gap` apart, below a top one of `top`. */
function tied(gap, top = 10) {
  return on("correctness_step", ({ top_logits }) => {
    for (const [i, entry] of top_logits.entries()) entry.logit = top - i * gap;
  });
}

test("the legs alternate, take the prompts in turn, and are asked what benchd asks", async () => {
  const { events, workers, pairs, scored, ...verdict } = await run();
  expect(verdict).toMatchObject({ correctness: "passed", timing: "passed", error: "", tokenMismatches: 0 });
  expect(events.join(" ")).toBe(
    Array(3).fill("control settle settle end candidate settle settle end").join(" "),
  );
  expect(pairs.map(({ prompt }) => prompt.name)).toEqual(["a", "b", "a"]);
  expect(scored.gains.composite).toBe(pairs.map(({ gains }) => gains.composite).sort((a, b) => a - b)[1]);
  expect(verdict.measured).toBe(scored.candidate);

  const window = [
    "prefill",
    "phase_diagnostics",
    "free_decode_begin",
    "free_decode_run",
    "phase_diagnostics",
  ];
  const kinds = workers.map(({ requests }) => requests.map(({ kind }) => kind));
  expect(kinds.slice(0, 5)).toEqual(Array(5).fill([...window, "prefill", ...window]));
  expect(verdict.gates.map(({ checkedSteps }) => checkedSteps)).toEqual([64, 1, 10]);
  expect(kinds[5]).toContain("correctness");
  const specs = ({ requests }) => requests.flatMap(({ spec }) => spec ?? []);
  expect(specs(workers[0])).toEqual([]);
  expect(specs(workers[1])).toEqual(Array(2).fill({ mode: "mtp", mtp: { depth: 3 } }));
});

test("the throw-away window is not checked, but both measured prefills are", async () => {
  const wrongAt = (id) => on("prefill", (reply) => void (reply.id === id && reply.token++));
  expect((await run({ control: wrongAt(1), candidate: wrongAt(1) })).timing).toBe("passed");
  for (const id of [6, 7]) {
    expect((await run({ candidate: wrongAt(id) })).error).toContain("timed prefill");
    expect((await run({ control: wrongAt(id) })).error).toContain("The control leg left its golden");
  }
});

test.each([
  [
    "a control that strays",
    { control: straying(1) },
    "The control leg left its golden. timed decode, step 0",
  ],
  ["an unknown key", { candidate: on("free_decode_run", { milliseconds: 1 }) }, "milliseconds"],
  [
    "wrong counters",
    { candidate: on("free_decode_run", { acceptance_lengths: [128] }) },
    "completed_work is 33",
  ],
  ["a mode that is not loaded", { candidate: on("hello", { spec_modes: ["serial"] }) }, "without mtp"],
  ["no echo", { candidate: on("free_decode_begin", { effective_spec: undefined }) }, "no effective_spec"],
  [
    "a clamped depth",
    { candidate: on("free_decode_begin", { effective_spec: { mode: "mtp", mtp: { depth: 2 } } }) },
    '"depth":2',
  ],
  ["a failed gate", { candidate: on("correctness", ({ tokens }) => void tokens.fill(1)) }, "run, step 0"],
  [
    "a gain under its floor",
    { floors: true, track: { prefill_speedup_floor: 0, decode_speedup_floor: 1e9 } },
    "decode gain",
  ],
  ["a slow control", { calibration: calibrationOf("", [steadyBand("b", 1e-15)]) }, "OUTSIDE-BAND: on b"],
])("%s fails the run", async (_name, options, reason) => {
  expect(await run(options)).toMatchObject({ timing: "failed", error: expect.stringContaining(reason) });
});

test("a control that is faster than its band passes", async () => {
  expect(await run({ calibration: calibrationOf("", [steadyBand("a", 1e6)]) })).toMatchObject({
    timing: "passed",
    withinBand: true,
  });
});

describe("on a clock that only the workers move", () => {
  /** Each request takes 1 ms, but the candidate's take what `cost(kind, pair, id)` says. */
  async function timed(track, cost) {
    let [now, pair] = [0, -1];
    using _clock = spyOn(performance, "now").mockImplementation(() => now);
    const candidate = (_reply, { kind, id }) => {
      if (kind === "hello") pair++;
      now += cost(kind, pair, id) ?? 1;
    };
    return await run({ floors: true, track, candidate, control: () => void now++ });
  }
  const decodeGains =
    (...gains) =>
    (kind, pair) =>
      kind === "free_decode_run" ? 1 / gains[pair] : 1;

  test("the mean counts every pair, and holds each to the floors", async () => {
    const mean = { official_pair_combine: "mean" };
    const { pairs } = await timed(mean, decodeGains(1, 16, 81));
    expect(compositeOf({ ...TRACK, ...mean }, pairs)).toBeCloseTo((1 + 8 + 27) / 3);
    expect(compositeOf(TRACK, pairs)).toBeCloseTo(8);
    expect((await timed({}, decodeGains(0.5, 2, 2))).timing).toBe("passed");
    expect((await timed(mean, decodeGains(0.5, 2, 2))).error).toContain("decode gain is 0.500");
  });

  test("any pair over a ceiling fails, and one at it does not", async () => {
    expect((await timed({ decode_speedup_ceiling: 4 }, decodeGains(1, 1, 4))).timing).toBe("passed");
    expect((await timed({ decode_speedup_ceiling: 4 }, decodeGains(1, 1, 8))).error).toContain(
      "ABOVE-CEILING",
    );
  });

  test("a seed that takes too long beside the prefill fails", async () => {
    const slowSeed = (kind) => (kind === "free_decode_begin" ? 2 : 1);
    expect((await timed({ seed_window_max_ratio: 2 }, slowSeed)).timing).toBe("passed");
    expect((await timed({ seed_window_max_ratio: 1.7 }, slowSeed)).error).toContain(
      "SEED-WINDOW-ABOVE-LIMIT",
    );
  });

  test.each([
    [3, 0.5],
    [4, 0.75],
  ])("%d timed prefills count by their median", async (official_prefill_timed_runs, milliseconds) => {
    const { measured } = await timed({ official_prefill_timed_runs }, (kind, _pair, id) =>
      kind === "prefill" ? { 7: 64, 8: 0.25, 9: 0.5 }[id] : 1,
    );
    expect(1000 * measured.prefillSeconds).toBe(milliseconds);
  });
});

test("only the dflash block of an echo may gain keys", async () => {
  const candidate = on(
    "free_decode_begin",
    ({ effective_spec }) => void Object.assign(effective_spec.dflash, { block: 8 }),
  );
  expect((await run({ candidate, drafting: { mode: "dflash", depth: 7 } })).timing).toBe("passed");
});

test("a hidden golden gets a fresh candidate, unless it is the scored one", async () => {
  expect((await run({ hidden: fullGolden() })).workers).toHaveLength(6);
  const hidden = fullGolden();
  hidden.correctness_gates.anchors[0].expected_token = 99;
  const { workers, correctness, mismatch } = await run({ hidden });
  expect([workers.length, correctness, mismatch.name]).toEqual([7, "failed", "anchor"]);
});

describe("a stream that leaves its golden", () => {
  test("is replayed on one more control leg, fed its own tokens, and passes with 12 near ties of 129", async () => {
    const { timing, tokenMismatches, workers, events } = await run({
      candidate: straying(12),
      control: tied(0.049),
    });
    expect([timing, tokenMismatches, events.at(-2)]).toEqual(["passed", 3 * 12, "control"]);
    const fed = workers[6].requests.slice(1, 4).map(({ token }) => token);
    expect(fed).toEqual([FIRST_DECODED - 1, FIRST_DECODED + 1, FIRST_DECODED + 3]);
  });

  test.each([
    ["13 near ties", straying(13), tied(0.049), "OVER-TOLERANCE: 13 of 129"],
    ["a gap over 0.5% of the top logit", straying(1), tied(0.051), "NOT-A-NEAR-TIE: at step 1"],
    ["a gap over 0.005 when the top logit is small", straying(1), tied(0.0051, 0.1), "NOT-A-NEAR-TIE"],
    ["the third choice", straying(1, 3), tied(1e-4), "is not its second choice"],
  ])("fails with %s", async (_name, candidate, control, reason) => {
    expect(await run({ candidate, control })).toMatchObject({
      timing: "failed",
      error: expect.stringContaining(reason),
      mismatch: { name: "timed stream" },
    });
  });

  test("has a gap of 0.005 at least, however small the top logit", async () => {
    expect((await run({ candidate: straying(1), control: tied(0.0049, 0.1) })).timing).toBe("passed");
  });

  test("need not be a near tie if the fixture has a tolerance but no gap", async () => {
    const track = { timed_token_near_tie_relative_gap: undefined };
    expect((await run({ candidate: straying(12, 3), track })).timing).toBe("passed");
    expect((await run({ candidate: straying(13, 3), track })).error).toContain("OVER-TOLERANCE");
  });

  test("fails at once if the fixture has no tolerance", async () => {
    const track = { timed_token_tolerance_per_thousand: 0 };
    const { timing, workers } = await run({ candidate: straying(1), control: tied(1e-4), track });
    expect([timing, workers.length]).toEqual(["failed", 6]);
  });
});
