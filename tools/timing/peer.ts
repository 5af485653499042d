// The same tests on llama.cpp and on this engine. Rates are tokens a second, over all streams.

import { z } from "zod";
import type { Engine } from "../../src/engine/engine.ts";
import { measureSpeed } from "../../src/eval/speed.ts";
import { EngineError } from "../../src/util/errors.ts";

/** llama-bench's defaults: a prompt, and steps from an empty context. */
export const [PROMPT, STEPS] = [512, 128];

const BenchRow = z.object({ avg_ts: z.number().positive() });

/** The standard output of one of llama.cpp's programs. */
export async function runPeer(program: string, words: readonly (string | number)[]): Promise<string> {
  const { exitCode, stdout, stderr } = await Bun.$`${program} ${words}`.nothrow().quiet();
  if (exitCode === 0) return stdout.toString();
  const last = stderr.toString().trimEnd().split("\n").slice(-20).join("\n");
  throw new EngineError("bad_argument", `${program} ended with status ${exitCode}:\n${last}`);
}

/** llama-bench's rate for each prompt's prefill, and last for decoding. */
export async function peerRates(
  bench: string,
  options: readonly (string | number)[],
  prompts: readonly number[],
  steps: number = STEPS,
): Promise<number[]> {
  const report = await runPeer(bench, [...options, "-p", prompts.join(), "-n", steps, "-r", 1, "-o", "json"]);
  const rows = z.array(BenchRow).length(prompts.length + 1);
  return rows.parse(JSON.parse(report)).map(({ avg_ts }) => avg_ts);
}

/** The same here. As in llama-bench, each test follows an untimed one. */
export function ownRates(engine: Engine, prompts: readonly number[]): number[] {
  const speed = (promptTokens: number, steps: number) =>
    measureSpeed(engine, { promptTokens, steps, streams: 1, runs: 1 });
  return [
    ...prompts.map((tokens) => speed(tokens, 1).prefill.tokensPerSecond),
    speed(1, STEPS).decode.tokensPerSecond,
  ];
}
