import { expect, test } from "bun:test";
import { ScoreFiles } from "../../src/track/judge/score-files.ts";
import { summarize } from "../../src/track/judge/summary.ts";

function summary(spec_accepted_total, synthetic) {
  const drafts = {
    effective_spec_mode: "mtp",
    effective_spec_depth: 3,
    spec_rounds: 100,
    spec_drafted_total: 300,
  };
  const metrics = { ...drafts, spec_accepted_total, synthetic };
  return summarize({ passed: true, metrics }, "local-iterate", new ScoreFiles("local-iterate"));
}

test("acceptance is reported, with its likely cause when it is near zero", () => {
  expect(summary(150, false)).toContain("150 of 300 drafts (50%) in 100 rounds");
  expect(summary(150, false)).not.toContain("warning");
  expect(summary(2, false)).toMatch(/warning .*Most likely its norms/);
});

test("on synthetic weights it is put down to the generator", () => {
  expect(summary(2, true)).toContain("a property of the weight generator");
  expect(summary(2, true)).not.toContain("norms");
});
