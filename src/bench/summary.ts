import { existsSync } from "node:fs";
import { z } from "zod";
import { readJsonFile } from "../checkpoint/json-file.ts";
import { messageOf } from "../errors.ts";
import type { Score, ScoreFiles } from "./score.ts";
import type { LocalMode } from "./track.ts";

const Seconds = z.number().positive();

const Baseline = z.object({
  metrics: z.object({
    prefill_seconds_per_token: Seconds,
    decode_seconds_per_token: Seconds,
    weights_hash: z.string().optional(),
  }),
});

function rate(secondsPerToken: number): string {
  return `${(1 / secondsPerToken).toFixed(1)} tok/s (${(1000 * secondsPerToken).toPrecision(3)} ms a token)`;
}

function comparison(path: string, prefill: number, decode: number, weightsHash: string): string {
  let baseline: z.infer<typeof Baseline>["metrics"];
  try {
    baseline = readJsonFile(path, Baseline, "bad_argument").metrics;
  } catch (error) {
    return `not compared. ${messageOf(error)}`;
  }
  if ((baseline.weights_hash ?? weightsHash) !== weightsHash)
    return `not compared: ${path} is for other weights`;
  const gain = (before: number, now: number): string => `${(before / now).toFixed(2)}x`;
  return (
    `prefill ${gain(baseline.prefill_seconds_per_token, prefill)} and ` +
    `decode ${gain(baseline.decode_seconds_per_token, decode)} as fast as ${path}`
  );
}

/** The result, for a person. */
export function summarize({ passed, metrics }: Score, mode: LocalMode, files: ScoreFiles): string {
  const { prefill_seconds_per_token: prefill, decode_seconds_per_token: decode } = metrics;
  const { decode_with_seed_seconds_per_token: withSeed, checked_steps, unaccepted_steps } = metrics;
  const rows: [string, string][] = [];
  if (!passed) rows.push(["reason", metrics.error]);
  if (metrics.synthetic) rows.push(["weights", "SYNTHETIC: seeded random numbers, not the real model"]);
  rows.push(["golden", metrics.golden_source]);
  if (metrics.engine_backend) {
    rows.push([
      "device",
      `${metrics.engine_backend}, ${metrics.engine_device}, ${metrics.engine_precision}, serial`,
    ]);
  }
  rows.push(["gates", `${checked_steps - unaccepted_steps} of ${checked_steps} steps accepted`]);
  if (prefill && decode && withSeed) {
    rows.push(["prefill", rate(prefill)]);
    rows.push(["decode", `${rate(decode)} over ${metrics.decode_tokens} tokens`]);
    rows.push(["with seed", rate(withSeed)]);
    if (existsSync(files.baselinePath)) {
      rows.push(["baseline", comparison(files.baselinePath, prefill, decode, metrics.weights_hash)]);
    }
  }
  rows.push(["score", `none in a local mode; the figures are in ${files.path}`]);
  const title = `${mode} ${passed ? "PASSED" : "FAILED"} (built-in judge, unofficial)`;
  return [title, ...rows.map(([label, text]) => `  ${label.padEnd(10)} ${text}`)].join("\n");
}
