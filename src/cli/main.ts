#!/usr/bin/env bun
// The `mlxfast` entry point.

import { type CommandDef, defineCommand, runCommand } from "citty";
import { description, version } from "../../package.json";
import { messageOf } from "../errors.ts";
import { asksForHelp, type OptionDef, strictOptions, usageOf } from "./options.ts";
import { isScript } from "./script.ts";
import { resident, runtimeWorker } from "./worker-commands.ts";

const FAILED = 1;
const UNKNOWN_COMMAND = 2;

/** citty types a command by its own arguments, so commands share no type without a cast. */
function lazy(load: () => Promise<{ default: unknown }>): () => Promise<CommandDef> {
  return async () => (await load()).default as CommandDef;
}

const COMMANDS: Record<string, () => Promise<CommandDef>> = {
  bench: lazy(() => import("./bench.ts")),
  benchmark: lazy(() => import("./benchmark.ts")),
  doctor: lazy(() => import("./doctor.ts")),
  "gpu-lock": lazy(() => import("./gpu-lock.ts")),
  resident: async () => resident,
  "resident-up": lazy(() => import("./resident-up.ts")),
  "runtime-worker": async () => runtimeWorker,
  "spec-declaration": lazy(() => import("./spec-declaration.ts")),
  setup: lazy(() => import("./setup.ts")),
  synth: lazy(() => import("./synth.ts")),
  transform: lazy(() => import("./transform.ts")),
  "verify-transform": lazy(() => import("./verify-transform.ts")),
};

const mlxfast = defineCommand({ meta: { name: "mlxfast", version, description }, subCommands: COMMANDS });

function fail(reason: string, status: number): void {
  process.stderr.write(`mlxfast: ${reason}\n`);
  process.exitCode = status;
}

async function main([name = "help", ...rest]: readonly string[]): Promise<void> {
  if (name === "--version") {
    process.stdout.write(`${version}\n`);
  } else if (name === "help" && rest.length > 0 && rest[0] !== "help") {
    await main([rest[0], "--help"]);
  } else if (name === "help" || asksForHelp([name])) {
    process.stdout.write(await usageOf(mlxfast));
  } else if (!Object.hasOwn(COMMANDS, name)) {
    fail(`"${name}" is not a command. Choose one of ${Object.keys(COMMANDS).join(", ")}.`, UNKNOWN_COMMAND);
  } else {
    const command = await COMMANDS[name]();
    const definitions = (command.args ?? {}) as Record<string, OptionDef>;
    if (isScript(command)) process.exitCode = await command.main(rest);
    else if (asksForHelp(rest)) process.stdout.write(await usageOf(command, mlxfast));
    else await runCommand(command, { rawArgs: strictOptions(rest, definitions) });
  }
}

await main(process.argv.slice(2)).catch((error) => fail(messageOf(error), FAILED));
