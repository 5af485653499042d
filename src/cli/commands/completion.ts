import { defineCommand } from "citty";
import { environment } from "../../util/environment.ts";
import { refuseArgument } from "../../util/errors.ts";
import { candidatesFor } from "../completion/candidates.ts";
import bash from "../completion/mlxfast.bash" with { type: "text" };
import fish from "../completion/mlxfast.fish" with { type: "text" };
import zsh from "../completion/mlxfast.zsh" with { type: "text" };
import { parseChoice } from "../options.ts";

/** Each hands the line to `--line`, and evaluates neither it nor the answer. */
const SCRIPTS = { bash, zsh, fish };
const SHELLS = Object.keys(SCRIPTS) as (keyof typeof SCRIPTS)[];

async function answerTo(line: string): Promise<string> {
  const found = await candidatesFor(line, environment);
  if (found === "files") return ":files\n";
  return found.map(({ word, description }) => `${word}${description ? `\t${description}` : ""}\n`).join("");
}

export default defineCommand({
  meta: {
    name: "completion",
    description: "Print the script with which a shell completes commands, flags and models",
  },
  args: {
    shell: {
      type: "positional",
      required: false,
      valueHint: SHELLS.join("|"),
      description: "The shell (Required)",
    },
    line: {
      type: "string",
      valueHint: "TEXT",
      description: "For the scripts: print what may complete this line",
    },
  },
  async run({ args }): Promise<void> {
    if (!args.line && !args.shell) refuseArgument(`Name a shell: ${SHELLS.join(", ")}.`);
    process.stdout.write(
      args.line ? await answerTo(args.line) : SCRIPTS[parseChoice("The shell", args._[0], SHELLS)],
    );
  },
});
