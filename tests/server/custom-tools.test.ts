import { expect, test } from "bun:test";
import { callText, serving } from "./harness.ts";

/** It has the traits of the grammar that Codex sends for its patches. */
const LIST = `start: "BEGIN" LF entry+ "END" LF?
entry: "+" /(.*)/ LF -> line
%import common.LF`;
const GOOD = 'BEGIN\n+a "b" </parameter> 🦩\n+\nEND';

async function inputOf(script, definition, template) {
  await using server = serving(script, { model: { bytes: true, template } });
  const tools = [{ type: "custom", name: "f", format: { type: "grammar", syntax: "lark", definition } }];
  const body = { input: "Go", tools, think: false, max_output_tokens: 200 };
  const { output, error } = await (await server.post("/v1/responses", body)).json();
  return error?.message ?? output[0].input;
}

const asJson = (input) =>
  `<tool_call>\n{"name": "f", "arguments": ${JSON.stringify({ input })}}\n</tool_call>`;

test.each([
  [GOOD, LIST],
  [`${GOOD}\n`, LIST],
  ["1 + 2", 'start: NUMBER ("+" NUMBER)*\nNUMBER: /\\d+/\n%ignore " "'],
  ["any\ntext", "start: /(.|\\n)*/"],
])("the input %j, which fits its Lark grammar, comes back unchanged", async (input, grammar) => {
  expect(await inputOf(callText("f", { input }), grammar)).toBe(input);
  expect(await inputOf(asJson(input), grammar, "json")).toBe(input);
});

test("a token that the grammar bars is not written", async () => {
  expect(await inputOf(callText("f", { input: "So: BEGIN\n-+a\nEND" }), LIST)).toBe("BEGIN\n+a\nEND");
});

test.each(["BEGIN\n-a\nEND", "BEGIN\n+a\n"])("a JSON call with %j is no success", async (input) => {
  expect(await inputOf(asJson(input), LIST, "json")).toContain("breaks the grammar of input");
});

test.each([undefined, "json"])("a malformed grammar is refused", async (template) => {
  expect(await inputOf("Hi", "start: missing", template)).toContain("missing");
});
