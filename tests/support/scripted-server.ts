// The server over a scripted model, as a program: scripted-server SETTINGS [COMMAND...]
// With a command, it serves until that ends, and exits as it did. No release contains this file.

import { writeFileSync } from "node:fs";
import { startServer } from "../../src/server/server.ts";
import { scriptedModel } from "./scripted.ts";

const [settings, ...command] = process.argv.slice(2);
const { rules, model: options, port = 0, promptsTo } = JSON.parse(settings);

// The first rule whose `when` is in the prompt gives the answer. The thought comes first, if one is open.
const model = scriptedModel((prompt) => {
  const { think = "Let me see.", say } = rules.find(({ when = "" }) => prompt.includes(when));
  return prompt.endsWith("<think>\n") ? `${think}\n</think>\n\n${say}` : say;
}, options);
const server = startServer(model, { port, log: (line) => console.error(line) });
process.on("SIGTERM", () => server.drain());
console.error(server.url);

if (command.length > 0) {
  const code = await Bun.spawn(command, { stdio: ["ignore", "inherit", "inherit"] }).exited;
  writeFileSync(promptsTo, JSON.stringify(model.runner.prompts));
  process.exit(code);
}
