import type { ArgsDef, CommandDef, CommandMeta } from "citty";
import { consola } from "consola";
import { messageOf } from "../src/util/errors.ts";
import { toolArguments } from "./native/arguments.ts";

/** Runs a developer's tool. What it throws is shown as one message, and gives status 2. */
export async function runTool<Args extends ArgsDef>(cmd: CommandDef<Args>): Promise<void> {
  const args = await toolArguments((cmd.meta as CommandMeta).description ?? "", cmd.args as Args);
  try {
    await cmd.run?.({ args, rawArgs: process.argv.slice(2), cmd });
  } catch (error) {
    consola.error(messageOf(error));
    process.exitCode = 2;
  }
}
