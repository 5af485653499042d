import { type ArgsDef, type CommandDef, runMain } from "citty";
import { consola } from "consola";
import { messageOf } from "../src/util/errors.ts";

/** Runs a developer's tool. What it throws is shown as one message, and gives status 2. */
export function runTool<Args extends ArgsDef>(command: CommandDef<Args>): Promise<void> {
  return runMain({
    ...command,
    async run(context) {
      try {
        await command.run?.(context);
      } catch (error) {
        consola.error(messageOf(error));
        process.exitCode = 2;
      }
    },
  } satisfies CommandDef<Args>);
}
