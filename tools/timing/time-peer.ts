// Times llama.cpp and this engine in turn on one GGUF. Only one of them holds the device's memory at a time.

import { defineCommand } from "citty";
import { z } from "zod";
import { type BackendOptions, openBackend } from "../../src/backends/open.ts";
import { deviceArgs, deviceOptions } from "../../src/cli/device-options.ts";
import { parseCount } from "../../src/cli/options.ts";
import { Engine } from "../../src/engine/engine.ts";
import { measureSpeed, median } from "../../src/eval/speed.ts";
import { table } from "../../src/eval/speed-report.ts";
import { KV_BLOCK } from "../../src/graph/ops.ts";
import { MAX_DECODE_ROWS } from "../../src/graph/tensor.ts";
import { EngineError } from "../../src/util/errors.ts";
import { openCheckpoint } from "../../src/weights/checkpoint.ts";
import { runTool } from "../run-tool.ts";
import { ownRates, PROMPT, peerRates, runPeer, STEPS } from "./peer.ts";

/** For each of several streams. llama.cpp would spend most of a round on longer prompts. */
const [STREAM_PROMPT, STREAM_STEPS] = [64, 64];
const STREAM_TOKENS = STREAM_PROMPT + STREAM_STEPS;

const BatchedRow = z.object({ speed_tg: z.number().positive() });

interface Tests {
  readonly prompts: readonly number[];
  readonly streams: readonly number[];
}

async function peerStreams(
  batched: string,
  options: readonly (string | number)[],
  { streams }: Tests,
): Promise<number[]> {
  const sizes = ["-npp", STREAM_PROMPT, "-ntg", STREAM_STEPS, "-npl", streams.join()];
  const context = STREAM_TOKENS * Math.max(...streams);
  const report = await runPeer(batched, [...options, ...sizes, "-c", context, "--output-format", "jsonl"]);
  const rows = z.array(BatchedRow).length(streams.length);
  return rows.parse(Bun.JSONL.parse(report)).map(({ speed_tg }) => speed_tg);
}

function ownRound(device: BackendOptions, gguf: string, { prompts, streams }: Tests): number[] {
  using backend = openBackend(device);
  using checkpoint = openCheckpoint(gguf);
  const slots = Math.max(...streams);
  const context = Math.max(slots * STREAM_TOKENS, ...prompts) + KV_BLOCK;
  const engine = new Engine(backend, checkpoint, { slots, context, kvBytes: Number.MAX_SAFE_INTEGER });
  const each = { promptTokens: STREAM_PROMPT, steps: STREAM_STEPS, runs: 1 };
  return [
    ...ownRates(engine, prompts),
    ...streams.map((count) => measureSpeed(engine, { ...each, streams: count }).decode.tokensPerSecond),
  ];
}

/** The options that put llama.cpp on our device. Left alone, a build without it would quietly take the CPU. */
async function peerDevice(
  bench: string,
  device: BackendOptions,
): Promise<{ name: string; options: (string | number)[] }> {
  using backend = openBackend(device);
  const name = `${backend.device}, at ${backend.precision}`;
  if (backend.name === "cpu") return { name, options: ["-dev", "none", "-t", backend.facts().units] };
  const wanted = backend.name === "cuda" ? "CUDA0" : "MTL0";
  if ((await runPeer(bench, ["--list-devices"])).includes(wanted))
    return { name, options: ["-dev", wanted, "-ngl", 999] };
  throw new EngineError(
    "bad_argument",
    `${bench} has no device ${wanted}. Build it for this GPU, or pass --backend cpu.`,
  );
}

await runTool(
  defineCommand({
    meta: { description: "Time prefill, decoding and several streams beside llama.cpp." },
    args: {
      bench: { type: "positional", description: "The llama-bench program" },
      batched: { type: "positional", description: "The llama-batched-bench program" },
      gguf: { type: "positional", description: "The model, for both" },
      ...deviceArgs,
      prompts: { type: "string", default: `${PROMPT},16384`, description: "Tokens in each prefill" },
      streams: { type: "string", default: "8,16,64,256", description: "Sequences that decode together" },
      runs: { type: "string", default: "3", description: "Rounds, of which the median is shown" },
    },
    async run({ args }) {
      const counts = (name: "prompts" | "streams", most?: number): number[] => [
        ...new Set(args[name].split(",").map((text) => parseCount(`--${name}`, text, most))),
      ];
      const tests = { prompts: counts("prompts"), streams: counts("streams", MAX_DECODE_ROWS) };
      const runs = parseCount("--runs", args.runs);
      const device = deviceOptions(args, "fast");
      const { bench, batched, gguf } = args as Record<"bench" | "batched" | "gguf", string>;
      const { name, options } = await peerDevice(bench, device);
      const common = ["-m", gguf, "-fa", "on", ...options];

      const rounds: Record<"peer" | "own", number[][]> = { peer: [], own: [] };
      const note = (who: keyof typeof rounds, rates: number[]): void => {
        rounds[who].push(rates);
        console.warn(`${who}: ${rates.map(Math.round).join(" ")}`);
      };
      for (let run = 0; run < runs; run++) {
        const alone = await peerRates(bench, common, tests.prompts);
        note("peer", [...alone, ...(await peerStreams(batched, common, tests))]);
        note("own", ownRound(device, gguf, tests));
      }
      const rows = [
        ...tests.prompts.map((tokens) => `Prefill of ${tokens}`),
        `Decode of ${STEPS}, from an empty context`,
        ...tests.streams.map((count) => `${count} streams of ${STREAM_PROMPT} + ${STREAM_STEPS} tokens`),
      ].map((test, i) => {
        const [peer, own] = [rounds.peer, rounds.own].map((all) => median(all.map((rates) => rates[i])));
        return [test, peer.toFixed(1), own.toFixed(1), (own / peer).toFixed(2)];
      });
      console.log([name, ...table([["tok/s", "llama.cpp", "mlxfast", "Ratio"], ...rows])].join("\n"));
    },
  }),
);
