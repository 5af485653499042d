import { relative } from "node:path";
import type { ArgsDef } from "citty";
import { asksForHelp, type Options, parseOptions, usageOf } from "../../src/cli/options.ts";
import { messageOf, refuseArgument } from "../../src/util/errors.ts";
import { ROOT } from "./target.ts";

/** Parses a tool's command line. `--help` ends the process with its usage, and so does a mistake, with `status`. */
export async function toolArguments<const Args extends ArgsDef>(
  description: string,
  args: Args = {} as Args,
  status = 2,
): Promise<Options<Args>> {
  const words = process.argv.slice(2);
  const usage = (): Promise<string> =>
    usageOf({ meta: { name: `bun ${relative(ROOT, Bun.main)}`, description }, args: args as ArgsDef });
  if (asksForHelp(words)) {
    process.stdout.write(await usage());
    process.exit(0);
  }
  try {
    const parsed = parseOptions(words, args);
    const extra = parsed._[Object.values(args).filter(({ type }) => type === "positional").length];
    return extra === undefined ? parsed : refuseArgument(`"${extra}" is one argument too many.`);
  } catch (error) {
    process.stderr.write(`${messageOf(error)}\n\n${await usage()}`);
    process.exit(status);
  }
}
