import { mkdtempSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { defineCommand } from "citty";
import type { NativeBackend } from "../backends/native-backend.ts";
import { measureSpeed, type SpeedOptions } from "../bench/speed.ts";
import { measureDrafts } from "../bench/speed-drafts.ts";
import { formatSpeedReport, type SpeedReport } from "../bench/speed-report.ts";
import { findOwnDrafter, openDrafter } from "../checkpoint/drafter.ts";
import { type DrafterMode, MAX_DEPTH } from "../checkpoint/drafter-types.ts";
import { isDirectory } from "../checkpoint/files.ts";
import { openPack } from "../checkpoint/pack.ts";
import { runWithProgress } from "../checkpoint/progress.ts";
import { defaultWeights } from "../checkpoint/reference.ts";
import { DEFAULT_CONTEXT, Engine, type EngineOptions } from "../engine/engine.ts";
import { EngineError } from "../errors.ts";
import { KV_BLOCK } from "../graph/ops.ts";
import { MAX_DECODE_ROWS } from "../graph/tensor.ts";
import { synthDrafterJob } from "../synthetic/drafter.ts";
import { synthJob } from "../synthetic/pack.ts";
import { GEOMETRIES, type SyntheticSize } from "../synthetic/sizes.ts";
import { deviceArgs, openDevice } from "./device-options.ts";
import { parseChoice, parseCount } from "./options.ts";

const SIZES = Object.keys(GEOMETRIES) as SyntheticSize[];
/** Far more than any cache holds. */
const PROBE_BYTES = 2 * 2 ** 30;

const MODES = Object.keys(MAX_DEPTH) as DrafterMode[];

interface Loading extends Pick<EngineOptions, "slots" | "context" | "drafterBits"> {
  /** A folder, or with a synthetic pack a mode. */
  readonly drafter: string | undefined;
}

function load(backend: NativeBackend, directory: string, options: Loading) {
  const began = performance.now();
  using pack = openPack(directory);
  const folder = options.drafter ?? findOwnDrafter(directory);
  using drafter = folder === undefined ? undefined : openDrafter(folder, pack.geometry);
  const engine = new Engine(backend, pack, { ...options, drafter, kvBytes: Number.MAX_SAFE_INTEGER });
  return { engine, synthetic: pack.synthetic, loadSeconds: (performance.now() - began) / 1000 };
}

async function loadSynthetic(backend: NativeBackend, size: SyntheticSize, options: Loading) {
  const mode = options.drafter && parseChoice("With --synthetic, --drafter", options.drafter, MODES);
  const scratch = mkdtempSync(join(tmpdir(), "mlxfast-bench-"));
  // An interrupted run exits without unwinding.
  const remove = (): void => rmSync(scratch, { recursive: true, force: true });
  process.once("exit", remove);
  try {
    const [output, drafter] = [join(scratch, size), mode && join(scratch, mode)];
    await runWithProgress("synth", synthJob({ size, seed: 1, output }));
    if (mode && drafter)
      await runWithProgress("synth", synthDrafterJob({ size, seed: 1, mode, output: drafter }));
    return load(backend, output, { ...options, drafter });
  } finally {
    remove();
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
    drafter: {
      type: "string",
      valueHint: "DIR",
      description: "Also time drafted rounds (default: the pack's own head). With --synthetic: mtp or dflash",
    },
    "drafter-bits": { type: "string", valueHint: "4|8", description: "Quantise the drafter as it loads" },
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
    if (args.drafter && streams > 1) {
      throw new EngineError("bad_argument", "Drafted rounds are timed for one stream. Leave out --streams.");
    }
    const runs = args.runs === undefined ? undefined : parseCount("--runs", args.runs, 1000);
    const bits = args["drafter-bits"] && parseChoice("--drafter-bits", args["drafter-bits"], ["4", "8"]);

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
    const loading: Loading = {
      slots: streams,
      context,
      drafter: args.drafter,
      drafterBits: bits ? (Number(bits) as 4 | 8) : undefined,
    };
    const { engine, ...loaded } = size
      ? await loadSynthetic(backend, size, loading)
      : load(backend, directory, loading);
    const speed = measureSpeed(engine, options);
    const drafts = measureDrafts(engine, options, speed.decode.milliseconds);
    const memory = backend.memory();
    const report: SpeedReport = {
      version: 1,
      model: size ?? directory,
      backend: backend.name,
      device: backend.device,
      precision: backend.precision,
      drafter: engine.drafter ? `${engine.drafter.mode}${bits ? `, ${bits}-bit` : ""}` : "none",
      drafts,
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
