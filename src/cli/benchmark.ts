import { existsSync } from "node:fs";
import { resolve } from "node:path";
import { defineCommand, type ParsedArgs } from "citty";
import { gatherInputs } from "../bench/inputs.ts";
import { judge } from "../bench/judge.ts";
import { ScoreFiles, scoreOf } from "../bench/score.ts";
import { summarize } from "../bench/summary.ts";
import { decodeSteps, type LocalMode, readTrack, type Track } from "../bench/track.ts";
import { startWorker, type Transport } from "../bench/worker-process.ts";
import { EngineError } from "../errors.ts";
import { GEOMETRIES, type SyntheticSize } from "../synthetic/sizes.ts";
import { deviceArgs, deviceOptions } from "./device-options.ts";
import { parseChoice } from "./options.ts";
import { runWithProgress } from "./progress.ts";
import { WORKER_PRECISION } from "./worker-options.ts";

const DEFAULT_ENGINE = ".build/release/bench-worker";
const SIZES = Object.keys(GEOMETRIES) as SyntheticSize[];
const MODES = ["local-iterate", "local-submit", "official"] as const;

/** Options of the track's script, with why each is refused. */
const REFUSED = {
  weights: "Set MLXFAST_WEIGHTS_PATH instead",
  golden: "Set MLXFAST_CORRECTNESS_GOLDEN_PATH instead",
  "score-path": "Set MLXFAST_SCORE_PATH instead",
  "mtp-depth": "The MTP head is not built yet, so runs are serial",
  "dflash-depth": "DFlash is not built yet, so runs are serial",
} as const;

const args = {
  "local-iterate": { type: "boolean", description: "Check the golden and time 128 tokens (the default)" },
  "local-submit": { type: "boolean", description: "Check the golden and time 1,023 tokens" },
  synthetic: {
    type: "string",
    valueHint: SIZES.join("|"),
    bare: "tiny",
    description: "Use seeded random weights and download nothing (tiny without a value)",
  },
  strict: { type: "boolean", description: "Also run the golden's anchors and free-run gates" },
  ...deviceArgs,
  official: { type: "boolean", description: "Refused. The paired run is not built yet" },
  ...Object.fromEntries(
    Object.entries(REFUSED).map(([name, reason]) => [
      name,
      { type: "string", valueHint: "VALUE", description: `Refused. ${reason}` } as const,
    ]),
  ),
} as const;

function refuse(message: string): never {
  throw new EngineError("bad_argument", message);
}

function say(line: string): void {
  process.stderr.write(`${line}\n`);
}

function chooseMode(given: ParsedArgs<typeof args>): LocalMode {
  const chosen = MODES.filter((mode) => given[mode]);
  if (chosen.length > 1) refuse(`--${chosen[0]} and --${chosen[1]} exclude each other. Give one mode.`);
  const [mode = process.env.MLXFAST_OFFICIAL_BENCHMARK_RUN === "1" ? "official" : "local-iterate"] = chosen;
  if (mode === "official") {
    const source = chosen.length > 0 ? "--official" : "MLXFAST_OFFICIAL_BENCHMARK_RUN=1";
    refuse(
      `${source} asks for the paired run, which is not built yet. Use --local-iterate or --local-submit.`,
    );
  }
  if (chosen.length === 0) say("No mode was given, so this is --local-iterate.");
  return mode;
}

function checkEnvironment(track: Track): void {
  const { MLXFAST_QWEN_MTP_TRACK_ID: trackId } = process.env;
  if (trackId && trackId !== track.track_id) {
    refuse(`MLXFAST_QWEN_MTP_TRACK_ID is "${trackId}", but this tree is for ${track.track_id}. Unset it.`);
  }
  const benchd = ["BENCHD", "BENCHCTL"].find((name) => process.env[name]);
  if (benchd) refuse(`${benchd} is set, but handing over to benchd is not built yet. Unset it.`);
}

export default defineCommand({
  meta: { name: "benchmark", description: "Check bench-worker against a golden and time it, as benchd does" },
  args,
  async run({ args: given }): Promise<void> {
    const started = performance.now();
    for (const [name, reason] of Object.entries(REFUSED)) {
      if (given[name] !== undefined) refuse(`--${name} is refused. ${reason}.`);
    }
    const synthetic =
      given.synthetic === undefined ? undefined : parseChoice("--synthetic", given.synthetic, SIZES);
    const { backend, precision, threads } = deviceOptions(given, WORKER_PRECISION);
    const mode = chooseMode(given);
    const track = readTrack(".");
    checkEnvironment(track);
    const engine = resolve(process.env.MLXFAST_ENGINE_BIN || DEFAULT_ENGINE);
    if (!existsSync(engine)) refuse(`There is no worker at ${engine}. Build one with \`bun run build\`.`);

    // benchd's command line has no room for the device, so it travels in the environment.
    const env = {
      ...process.env,
      BENCH_WORKER_BACKEND: backend,
      BENCH_WORKER_PRECISION: precision,
      BENCH_WORKER_THREADS: threads?.toString(),
    };
    const start = (weights: string): Transport => startWorker({ engine, weights, env, log: say });
    const files = new ScoreFiles(mode, process.env.MLXFAST_SCORE_PATH);
    files.clear();
    const inputs = await gatherInputs({ track, mode, synthetic, env, run: runWithProgress, say, start });

    const worker = start(inputs.weights);
    const verdict = await judge(worker, inputs.golden, {
      caseSteps: track.correctness_steps,
      decodeSteps: decodeSteps(track, mode),
      vocab: inputs.rules.vocab,
      strict: given.strict === true,
      onStage: say,
    }).finally(() => worker[Symbol.asyncDispose]());

    const wallSeconds = (performance.now() - started) / 1000;
    const score = scoreOf({ track, mode, inputs, verdict, precision, wallSeconds });
    process.stdout.write(files.write(score));
    say(`\n${summarize(score, mode, files)}`);
    if (!score.passed) process.exitCode = 1;
  },
});
