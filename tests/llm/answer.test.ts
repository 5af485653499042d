import { expect, test } from "bun:test";
import { collect } from "../../src/llm/answer.ts";
import { scriptedModel } from "../support/scripted.ts";

test("an answer gathers thinking, text and parsed calls", async () => {
  const call = (n) =>
    `<tool_call>\n<function=add>\n<parameter=n>\n${n}\n</parameter>\n</function>\n</tool_call>`;
  await using model = scriptedModel(`Hm\n</think>\n\nSure.\n\n${call(1)}\n${call(2)}`, { delivery: "token" });
  const tools = [{ name: "add", parameters: { type: "object", properties: { n: { type: "integer" } } } }];
  const { events } = await model.reply({ messages: [{ role: "user", content: "Go" }], tools });
  expect(await collect((await Array.fromAsync(events)).flat())).toMatchObject({
    reasoning: "Hm",
    content: "Sure.",
    toolCalls: [1, 2].map((n) => ({ name: "add", arguments: { n } })),
    finish: "tools",
  });
});

test("a large integer keeps its digits, in the answer and when it is handed back", async () => {
  const call =
    "<tool_call>\n<function=get>\n<parameter=id>\n1234567890123456789\n</parameter>\n</function>\n</tool_call>";
  await using model = scriptedModel(call);
  const request = { messages: [{ role: "user", content: "Go" }], tools: [{ name: "get" }], effort: "none" };
  const { toolCalls } = await collect((await Array.fromAsync((await model.reply(request)).events)).flat());
  expect(JSON.stringify(toolCalls[0].arguments)).toBe('{"id":1234567890123456789}');
  await model.reply({ ...request, messages: [{ role: "assistant", content: "", toolCalls }] });
  expect(model.runner.prompts[1]).toContain(call);
});
