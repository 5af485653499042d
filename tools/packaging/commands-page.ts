// Writes the manual's page of commands from their definitions.

import { join } from "node:path";
import type { CommandDef, CommandMeta } from "citty";
import { COMMANDS } from "../../src/cli/command-table.ts";
import type { OptionDef } from "../../src/cli/options.ts";
import { groupsOf } from "../../src/cli/overview.ts";
import { replaceFile } from "../../src/util/replace-file.ts";
import { toolArguments } from "../native/arguments.ts";
import { ROOT } from "../native/target.ts";

export const COMMANDS_PAGE = join(ROOT, "docs/commands.md");

const PREAMBLE = `<!-- Made by tools/packaging/commands-page.ts. -->

# Commands

\`mlxfast COMMAND --help\` explains each option and gives its default. The commands that stand behind a script show their
arguments only there.
`;

function entryOf(name: string, { meta, args = {} }: CommandDef): string {
  const options = Object.entries(args as Record<string, OptionDef>)
    .filter(([, { description }]) => !description?.startsWith("Refused"))
    .map(([option, { type }]) => (type === "positional" ? `\`${option.toUpperCase()}\`` : `\`--${option}\``));
  return `- **${name}**: ${(meta as CommandMeta).description}.\n${options.length > 0 ? `  ${options.join(" ")}\n` : ""}`;
}

export async function commandsPage(): Promise<string> {
  let page = PREAMBLE;
  for (const [title, names] of Object.entries(groupsOf(Object.keys(COMMANDS)))) {
    page += `\n## ${title}\n\n`;
    for (const name of names) page += entryOf(name, await COMMANDS[name]());
  }
  return page;
}

if (import.meta.main) {
  await toolArguments("Rewrites docs/commands.md.");
  replaceFile(COMMANDS_PAGE, await commandsPage(), { name: "the page of commands", ours: /^<!-- Made by/ });
}
