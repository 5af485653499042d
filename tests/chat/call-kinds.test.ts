import { describe, expect, test } from "bun:test";
import { scriptedModel } from "../support/scripted.ts";
import { IDEAS, KINDS, tools } from "./call-cases.ts";
import { assistant, eventsOf, joined, jsonCall, markup, replyTo, user } from "./support.ts";

let script = "";
const models = [{}, { bytes: true }].map((options) =>
  scriptedModel(() => script, { delivery: "whole", ...options }),
);

describe.each(Object.entries(KINDS))("%s", (_, cases) => {
  test.each(cases)("%j", async (given, expected) => {
    script = given;
    for (const model of models)
      expect(joined(await eventsOf(model, { tools, effort: "none" }))).toEqual(expected);
  });
});

test.each(IDEAS)("the thought %j makes no call", async (idea) => {
  const reply = await replyTo((prompt) => (prompt.endsWith("<think>\n") ? idea : "I will not."), { tools });
  const thinking = idea.replace("\n</think>", "").replaceAll("\uFDEF", "");
  expect(reply).toMatchObject({ thinking, calls: [], reason: "end" });
});

test("a quotation that the prompt left open goes on", async () => {
  const call = markup("now");
  const continuing = (begun, text) =>
    replyTo(text, { tools, continueLast: true, messages: [user("?"), assistant(begun)] });
  expect(await continuing("So:\n```xml\n", `${call}\n\`\`\``)).toMatchObject({
    text: `${call}\n\`\`\``,
    calls: [],
  });
  expect((await continuing("So:\n```\nls\n", `\`\`\`\n${call}`)).calls).toEqual([["now", {}]]);
});

test("thinking goes on streaming after an idea for a call", async () => {
  const events = await eventsOf(
    scriptedModel(`${markup("write", { path: "a" })}\n${"7".repeat(50)}</think>No.`),
    { tools },
  );
  expect(events.filter(({ type }) => type === "thinking").length).toBeGreaterThan(45);
});

test("a value that is cut after an example in it is not complete", async () => {
  const written = `<tool_call>\n<function=write>\n<parameter=text>\n${markup("write", { path: "a" })}`;
  for (const more of ["", "\nThen"]) {
    script = `${written}${more}and so on`;
    const maxTokens = `${written}${more}`.replace(/<\/?tool_call>/g, "1").length;
    const reply = joined(await eventsOf(models[1], { tools, effort: "none", maxTokens }));
    expect(reply).toMatchObject({ calls: [["write", expect.any(String)]], reason: "length" });
  }
});

test.each(["json", "plain"])("JSON calls are read under the template %p", async (template) => {
  const call = jsonCall("write", { text: "</tool_call> }" });
  const answering = (text) => replyTo(text, { tools, effort: "none" }, { template });
  expect(await answering(`So.\n${call}\n${jsonCall("now")}`)).toMatchObject({
    text: "So.",
    calls: [
      ["write", { text: "</tool_call> }" }],
      ["now", {}],
    ],
    reason: "tools",
  });
  expect(await answering(`\`\`\`\n${call}\n\`\`\``)).toMatchObject({
    text: `\`\`\`\n${call}\n\`\`\``,
    calls: [],
  });
  const maxTokens = template === "json" ? 40 : 50;
  const cut = await eventsOf(scriptedModel(call, { template, bytes: true }), {
    tools,
    effort: "none",
    maxTokens,
  });
  expect(joined(cut)).toMatchObject({
    text: "",
    calls: [["write", expect.stringMatching(/^\{"text/)]],
    reason: "length",
  });
});
