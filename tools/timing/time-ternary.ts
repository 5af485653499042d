// Times a ternary checkpoint on the CPU beside llama.cpp, in alternating runs, and beside the read bandwidth between
// its steps, since that of a shared host changes by the minute.

import { defineCommand } from "citty";
import { openBackend } from "../../src/backends/open.ts";
import { layoutArgs, layoutOptions } from "../../src/cli/layout-options.ts";
import { parseCount } from "../../src/cli/options.ts";
import { Engine } from "../../src/engine/engine.ts";
import { measureOnce, measureSpeed, median } from "../../src/eval/speed.ts";
import { table } from "../../src/eval/speed-report.ts";
import { openCheckpoint } from "../../src/weights/checkpoint.ts";
import { runTool } from "../run-tool.ts";
import { peerRates } from "./peer.ts";

const PROBE_BYTES = 2 ** 30;
const STEPS_BETWEEN_PROBES = 8;
const COLUMNS = [
  "Round",
  "Prefill",
  "llama.cpp",
  "Ratio",
  "Decode",
  "llama.cpp",
  "Ratio",
  "Reads, GB/s",
  "Used, %",
];

await runTool(
  defineCommand({
    meta: { description: "Time a ternary checkpoint on the CPU, beside llama.cpp." },
    args: {
      peer: { type: "positional", description: "The llama-bench program" },
      gguf: { type: "positional", description: "From tools/reference/write_tq2_gguf.py" },
      checkpoint: { type: "positional", description: "The checkpoint whose sizes it has" },
      weights: layoutArgs.weights,
      threads: { type: "string", default: "2", description: "For both" },
      prompt: { type: "string", default: "512", description: "Tokens to prefill" },
      tokens: { type: "string", default: "32", description: "Tokens to decode" },
      runs: { type: "string", default: "3", description: "Rounds" },
    },
    async run({ args }) {
      const [threads, promptTokens, steps, runs] = (["threads", "prompt", "tokens", "runs"] as const).map(
        (name) => parseCount(`--${name}`, args[name]),
      );
      const { weights } = layoutOptions(args);
      using backend = openBackend({ backend: "cpu", precision: "fast", threads, weights });
      using checkpoint = openCheckpoint(args.checkpoint as string);
      const engine = new Engine(backend, checkpoint);
      const alone = { streams: 1, runs: 1 };
      // An untimed prompt would take llama.cpp minutes, so neither engine has one.
      const peerOptions = ["-m", args.gguf as string, "-t", threads, "--no-warmup"];

      const rounds: number[][] = [];
      for (let run = 0; run < runs; run++) {
        const prefill = measureOnce(engine, { ...alone, promptTokens, steps: 2 }).prefill.tokensPerSecond;
        // As in llama-bench, decoding starts from an empty context.
        const spells = Array.from({ length: Math.ceil(steps / STEPS_BETWEEN_PROBES) }, () => {
          const { tokensPerSecond, bytes } = measureSpeed(engine, {
            ...alone,
            promptTokens: 1,
            steps: STEPS_BETWEEN_PROBES,
          }).decode;
          const reads = backend.readBandwidth(PROBE_BYTES);
          return [tokensPerSecond, reads / 1e9, (100 * tokensPerSecond * bytes) / reads];
        });
        const [decode, ...bandwidth] = medians(spells);
        const peer = await peerRates(args.peer as string, peerOptions, [promptTokens], steps);
        rounds.push([prefill, peer[0], prefill / peer[0], decode, peer[1], decode / peer[1], ...bandwidth]);
        console.warn(`Round ${run + 1}: ${cells(rounds[run]).join(" ")}`);
      }
      console.log(
        [
          backend.device,
          ...table([
            COLUMNS,
            ...rounds.map((row, i) => [`${i + 1}`, ...cells(row)]),
            ["Median", ...cells(medians(rounds))],
          ]),
        ].join("\n"),
      );
    },
  }),
);

function medians(rows: readonly number[][]): number[] {
  return rows[0].map((_, i) => median(rows.map((row) => row[i])));
}

function cells(row: readonly number[]): string[] {
  return row.map((value) => value.toPrecision(3));
}
