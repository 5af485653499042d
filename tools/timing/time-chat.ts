// Times the text layer, in processor time.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { Prompter } from "../../src/chat/prompt/prompter.ts";
import { openTokenizer } from "../../src/chat/prompt/tokenizer.ts";
import { Replier } from "../../src/chat/replier.ts";
import type { ChatRequest, Message } from "../../src/chat/types.ts";
import { toolArguments } from "../native/arguments.ts";

const { model } = await toolArguments("Times the tokenizer, the template and the reply's parser.", {
  model: { type: "positional", required: true, description: "A folder with a tokenizer and a chat template" },
});
const root = join(import.meta.dir, "../..");
const files = [...new Bun.Glob("src/**/*.ts").scanSync(root)].sort();
const text = files.map((file) => readFileSync(join(root, file), "utf8")).join("");

/** Prints the time of one of the `count` things that `work` does. */
async function time<T>(name: string, work: () => T | Promise<T>, count = 1): Promise<T> {
  const start = process.cpuUsage();
  const result = await work();
  const { user, system } = process.cpuUsage(start);
  console.log(`${name}: ${((user + system) / 1000 / count).toPrecision(3)} ms`);
  return result;
}

const tokenizer = await time("Loading the tokenizer", () => openTokenizer(model));
await time("Tokenising 100 KB", () => tokenizer.encode(text.slice(0, 5e5)), 5);
const options = {
  vocab: Math.max(...tokenizer.markers.values()) + 1,
  stopTokens: [],
  context: 65536,
  vision: false,
};
const prompter = new Prompter(model, options);
const replier = await time("Loading the vocabulary", () => new Replier(tokenizer, options));

const messages: Message[] = Array.from({ length: 80 }, (_, i) => ({
  role: i % 2 ? "assistant" : "user",
  content: text.slice(800 * i, 800 * (i + 1)),
}));
const { request: job } = await time("A new history", () => prompter.prepare({ messages }));
const followUps = Array.from({ length: 50 }, (_, i) =>
  structuredClone([...messages, { ...messages[0], content: `${i}?` }]),
);
const followUp = () => Promise.all(followUps.map((messages) => prompter.prepare({ messages })));
await time(`A follow-up to its ${job.prompt.length} tokens`, followUp, followUps.length);
const huge = { messages: [{ ...messages[0], content: text.repeat(3e7 / text.length) }] };
await time("Refusing 30 MB", () => prompter.prepare(huge).catch(() => {}));

async function timeReply(name: string, request: Partial<ChatRequest>, output: string): Promise<void> {
  const { rules } = await prompter.prepare({ messages: messages.slice(0, 1), effort: "none", ...request });
  const tokens = tokenizer.encode(output);
  const processor = await time(`${name}, before the first token`, () =>
    replier.processorFor(rules, () => {}),
  );
  const follow = () => tokens.map((token) => processor.allows(token) && processor.take({ token }));
  await time(`${name}, for each token`, follow, tokens.length);
}

const parameters = { properties: { text: { type: "string" } } };
const code = text.slice(0, 4e5).replaceAll("<", "(");
for (const length of [2, 120, 2, 120]) {
  const tools = Array.from({ length }, (_, i) => ({ name: `f${i}`, parameters }));
  await timeReply(
    `A call among ${length} tools`,
    { tools },
    `<tool_call>\n<function=f1>\n<parameter=text>\n${code}`,
  );
}
