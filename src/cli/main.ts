#!/usr/bin/env -S bun --no-env-file --config=/dev/null
// The `mlxfast` entry point.

import { type CommandDef, defineCommand, runCommand } from "citty";
import { description, version } from "../../package.json";
import { messageOf } from "../util/errors.ts";
import { suggestion } from "../util/suggest.ts";
import { asksForHelp, type OptionDef, strictOptions, usageOf } from "./options.ts";
import { overviewOf } from "./overview.ts";
import { refuseStaleBuild } from "./stale-build.ts";
import { forTerminal, handleOutputErrors } from "./terminal/reply-view.ts";
import { isScript } from "./track/script.ts";
import { resident, runtimeWorker } from "./track/worker/commands.ts";

const FAILED = 1;
const UNKNOWN_COMMAND = 2;
/** The track's scripts know this program by the name of a link to it. */
const PROGRAM = [process.argv0, Bun.main].some((path) => /\bmlxfast-swift(\.ts)?$/.test(path))
  ? "mlxfast-swift"
  : "mlxfast";

/** citty types a command by its own arguments, so commands share no type without a cast. */
function lazy(load: () => Promise<{ default: unknown }>): () => Promise<CommandDef> {
  return async () => (await load()).default as CommandDef;
}

const COMMANDS: Record<string, () => Promise<CommandDef>> = {
  "attach-benchmark-oracle": lazy(() => import("./track/attach-benchmark-oracle.ts")),
  bench: lazy(() => import("./commands/bench.ts")),
  "bench-serve": lazy(() => import("./commands/bench-serve.ts")),
  benchmark: lazy(() => import("./track/benchmark.ts")),
  chat: lazy(() => import("./commands/chat.ts")),
  "checkpoint-shards": lazy(() => import("./track/checkpoint-shards.ts")),
  "calibrate-box": lazy(() => import("./track/calibrate-box.ts")),
  compare: lazy(() => import("./track/loop/compare.ts")),
  default: lazy(() => import("./commands/default.ts")),
  doctor: lazy(() => import("./commands/doctor.ts")),
  "fetch-benchd": lazy(() => import("./track/fetch-benchd.ts")),
  "fetch-goldens": lazy(() => import("./track/fetch-goldens.ts")),
  generate: lazy(() => import("./commands/generate.ts")),
  "gpu-lock": lazy(() => import("./track/gpu-lock.ts")),
  history: lazy(() => import("./track/loop/history.ts")),
  inspect: lazy(() => import("./commands/inspect.ts")),
  launch: lazy(() => import("./commands/launch.ts")),
  "lint-manifest": lazy(() => import("./track/lint-manifest.ts")),
  list: lazy(() => import("./commands/list.ts")),
  "mtp-verify": lazy(() => import("./track/worker/mtp-verify.ts")),
  "new-track": lazy(() => import("./track/new-track.ts")),
  perplexity: lazy(() => import("./commands/perplexity.ts")),
  pull: lazy(() => import("./commands/pull.ts")),
  "record-golden": lazy(() => import("./track/record-golden.ts")),
  "measure-and-score": lazy(() => import("./track/measure-and-score.ts")),
  "ranked-box-preflight": lazy(() => import("./track/ranked-box-preflight.ts")),
  resident: async () => resident,
  "resident-up": lazy(() => import("./track/resident-up.ts")),
  rm: lazy(() => import("./commands/rm.ts")),
  "runtime-worker": async () => runtimeWorker,
  serve: lazy(() => import("./commands/serve.ts")),
  setup: lazy(() => import("./track/setup.ts")),
  "spec-declaration": lazy(() => import("./track/spec-declaration.ts")),
  "stage-baseline-workspace": lazy(() => import("./track/stage-baseline-workspace.ts")),
  sweep: lazy(() => import("./track/loop/sweep.ts")),
  synth: lazy(() => import("./commands/synth.ts")),
  trace: lazy(() => import("./track/loop/trace.ts")),
  transform: lazy(() => import("./track/transform.ts")),
  tune: lazy(() => import("./commands/tune.ts")),
  "verify-transform": lazy(() => import("./track/verify-transform.ts")),
};

/** The commands whose result is a verdict on the build. */
const MEASURING = [
  "bench",
  "bench-serve",
  "benchmark",
  "doctor",
  "measure-and-score",
  "perplexity",
  "sweep",
  "trace",
  "tune",
];

const mlxfast = defineCommand({ meta: { name: "mlxfast", version, description } });

function fail(reason: string, status: number): void {
  process.stderr.write(`${PROGRAM}: ${forTerminal(reason)}\n`);
  process.exitCode = status;
}

async function main([name = "help", ...rest]: readonly string[]): Promise<void> {
  if (name === "--version") {
    process.stdout.write(`${version}\n`);
  } else if (name === "help" && rest.length > 0 && rest[0] !== "help") {
    await main([rest[0], "--help"]);
  } else if (name === "help" || asksForHelp([name])) {
    process.stdout.write(await overviewOf(COMMANDS));
  } else if (!Object.hasOwn(COMMANDS, name)) {
    const hint = suggestion(name, Object.keys(COMMANDS));
    fail(
      `"${name}" is not a command.${hint} Try chat, generate or serve, or --help for the rest.`,
      UNKNOWN_COMMAND,
    );
  } else {
    if (MEASURING.includes(name) && !asksForHelp(rest)) refuseStaleBuild();
    const command = await COMMANDS[name]();
    const definitions = (command.args ?? {}) as Record<string, OptionDef>;
    if (isScript(command)) process.exitCode = await command.main(rest);
    else if (asksForHelp(rest)) process.stdout.write(await usageOf(command, mlxfast));
    else await runCommand(command, { rawArgs: strictOptions(rest, definitions) });
  }
}

handleOutputErrors(PROGRAM);
await main(process.argv.slice(2)).catch((error) => fail(messageOf(error), FAILED));
