import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { defineCommand } from "citty";
import type { NativeBackend } from "../backends/native-backend.ts";
import { measureSpeed, type SpeedOptions } from "../bench/speed.ts";
import { formatSpeedReport, type SpeedReport } from "../bench/speed-report.ts";
import { isDirectory } from "../checkpoint/files.ts";
import { openPack } from "../checkpoint/pack.ts";
import { defaultWeights } from "../checkpoint/reference.ts";
import { DEFAULT_CONTEXT, Engine } from "../engine/engine.ts";
import { EngineError } from "../errors.ts";
import { KV_BLOCK } from "../graph/ops.ts";
import { MAX_DECODE_ROWS } from "../graph/tensor.ts";
import { synthJob } from "../synthetic/pack.ts";
import { GEOMETRIES, type SyntheticSize } from "../synthetic/sizes.ts";
import { deviceArgs, openDevice } from "./device-options.ts";
import { parseChoice, parseCount } from "./options.ts";
import { runWithProgress } from "./progress.ts";

const SIZES = Object.keys(GEOMETRIES) as SyntheticSize[];
/** Far more than any cache holds. */
const PROBE_BYTES = 2 * 2 ** 30;

function load(backend: NativeBackend, directory: string, slots: number, context: number) {
  const began = performance.now();
  using pack = openPack(directory);
  const engine = new Engine(backend, pack, { slots, context, kvBytes: Number.MAX_SAFE_INTEGER });
  return { engine, synthetic: pack.synthetic, loadSeconds: (performance.now() - began) / 1000 };
}

async function loadSynthetic(backend: NativeBackend, size: SyntheticSize, slots: number, context: number) {
  const scratch = mkdtempSync(join(tmpdir(), "mlxfast-bench-"));
  try {
    const output = join(scratch, size);
    await runWithProgress("synth", synthJob({ size, seed: 1, output }));
    return load(backend, output, slots, context);
  } finally {
    rmSync(scratch, { recursive: true, force: true });
  }
}

export default defineCommand({
  meta: { name: "bench", description: "Measure prefill and decode speed, beside the device's bandwidth" },
  args: {
    model: {
      type: "string",
      valueHint: "DIR",
      description: "A pack (default: $MLXFAST_WEIGHTS_PATH, else weights)",
    },
    synthetic: {
      type: "string",
      valueHint: SIZES.join("|"),
      description: "Use a temporary random pack instead",
    },
    ...deviceArgs,
    prompt: { type: "string", valueHint: "N", default: "512", description: "Tokens in each prompt" },
    tokens: { type: "string", valueHint: "N", default: "128", description: "Tokens to decode after it" },
    streams: { type: "string", valueHint: "N", default: "1", description: "Sequences that decode together" },
    runs: { type: "string", valueHint: "N", description: "Timed runs (default: 5, or 1 on the CPU)" },
    json: { type: "boolean", description: "Print JSON instead of tables" },
  },
  async run({ args }): Promise<void> {
    if (args.model && args.synthetic)
      throw new EngineError("bad_argument", "Give --model or --synthetic, not both.");
    const size = args.synthetic ? parseChoice("--synthetic", args.synthetic, SIZES) : undefined;
    const directory = args.model ?? defaultWeights(process.env);
    if (!size && !isDirectory(directory)) {
      const remedy = "Pass --model DIR, or --synthetic 27b to measure without a model.";
      throw new EngineError("bad_argument", `There is no model at ${directory}. ${remedy}`);
    }
    const { maxPositions } = GEOMETRIES["27b"];
    const promptTokens = parseCount("--prompt", args.prompt, maxPositions);
    const steps = parseCount("--tokens", args.tokens, maxPositions);
    const streams = parseCount("--streams", args.streams, MAX_DECODE_ROWS);
    const runs = args.runs === undefined ? undefined : parseCount("--runs", args.runs, 1000);

    using backend = openDevice(args, "fast");
    const options: SpeedOptions = {
      promptTokens,
      steps,
      streams,
      runs: runs ?? (backend.name === "cpu" ? 1 : 5),
    };
    const readBytesPerSecond = backend.readBandwidth(PROBE_BYTES);
    const context = Math.max(
      DEFAULT_CONTEXT,
      streams * KV_BLOCK * Math.ceil((promptTokens + steps) / KV_BLOCK),
    );
    const { engine, ...loaded } = size
      ? await loadSynthetic(backend, size, streams, context)
      : load(backend, directory, streams, context);
    const speed = measureSpeed(engine, options);
    const memory = backend.memory();
    const report: SpeedReport = {
      version: 1,
      model: size ?? directory,
      backend: backend.name,
      device: backend.device,
      precision: backend.precision,
      drafter: "none",
      ...loaded,
      ...options,
      context,
      readBytesPerSecond,
      memory: {
        allocatedBytes: memory.allocated,
        deviceBytes: memory.device,
        peakResidentBytes: 1024 * process.resourceUsage().maxRSS,
      },
      ...speed,
    };
    process.stdout.write(args.json ? `${JSON.stringify(report, null, 2)}\n` : formatSpeedReport(report));
  },
});
