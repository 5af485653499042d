// The tool-call parser, on soups of tags and on damaged calls.

import { expect, test } from "bun:test";
import * as fc from "fast-check";
import { KINDS, tools } from "../chat/call-cases.ts";
import { eventsOf, joined, jsonCall, markup, read } from "../chat/support.ts";
import { scriptedModel } from "../support/scripted.ts";

const TOKENS = /(<\/?tool_call>)/;
const WORDS = [
  ..."\n\n <>={}[]\"'\\:,`~1a🦩𠀀",
  "```\n",
  "    ",
  "write",
  "path",
  '"name"',
  '"arguments"',
  "__proto__",
];
const TAGS = [
  ...["tool_call", "function", "parameter", "function_call"].flatMap((name) => [
    `<${name}>`,
    `</${name}>`,
    `\n</${name}>`,
  ]),
  ...["write", "now", "nope"].flatMap((name) => [
    `<function=${name}>\n`,
    `\n<tool_call>\n<function=${name}>\n`,
  ]),
  ...["text", "ids", "name", "write"].map((key) => `<parameter=${key}>\n`),
  '<parameter name="path">',
  '<tool_call>{"name": "write", "arguments": {"text": ',
  markup("write", { path: "a" }),
  jsonCall("now"),
];
const bit = fc.constantFrom(...WORDS, ...TAGS, ...TAGS);
const soup = fc.string({ unit: bit, maxLength: 30, size: "max" });
const scripts = Object.values(KINDS).flatMap((cases) =>
  cases.map(([script]) => script.replaceAll("\uFDEF", "")),
);
const damaged = fc
  .tuple(
    fc.noBias(fc.constantFrom(...scripts)),
    fc.array(fc.tuple(fc.noBias(fc.nat(300)), fc.nat(12), fc.oneof(fc.constant(""), bit)), { maxLength: 3 }),
  )
  .map(([script, edits]) =>
    edits.reduce(
      (text, [at, gone, added]) =>
        Array.from(text)
          .toSpliced(at % (text.length + 1), gone, added)
          .join(""),
      script,
    ),
  );
const output = fc.oneof(soup, damaged);

test("any output reads the same however it is cut, calls only declared tools, and is intact if it calls none", () => {
  const outcomes = new Set();
  const property = fc.property(output, fc.boolean(), fc.boolean(), (text, ended, callTokens) => {
    const seen = read(text, tools, { ended, callTokens });
    expect(read(text, tools, { ended, callTokens, cut: TOKENS })).toEqual(seen);
    if (!callTokens) expect(read([...text], tools, { ended, callTokens })).toEqual(seen);
    if (seen.calls.length === 0) expect(seen.text).toBe(text);
    expect(seen.text.isWellFormed()).toBe(true);
    for (const [i, [name, json, value]] of seen.calls.entries()) {
      expect(["write", "now"]).toContain(name);
      expect(json).not.toMatch(/\\udc0[0-3]/);
      if (seen.whole || i < seen.calls.length - 1) expect(value).toBeObject();
    }
    outcomes.add(`${Math.min(seen.calls.length, 2)} ${seen.whole}`);
  });
  fc.assert(property, { seed: 1, numRuns: 1500 });
  expect(outcomes.size).toBe(5);
});

test("calls whose values are words and whole calls, to any depth, come back exactly", () => {
  const words = fc.string({ unit: fc.constantFrom(...WORDS.filter((word) => word !== "<")), maxLength: 6 });
  const { call } = fc.letrec((tie) => ({
    value: fc
      .array(
        fc.oneof(
          { maxDepth: 2 },
          words,
          tie("call").map(({ script }) => `\n${script}`),
        ),
        { maxLength: 3 },
      )
      .map((parts) => parts.join("")),
    call: fc
      .tuple(
        fc.constantFrom(markup, markup, jsonCall),
        fc.record({ path: tie("value"), text: tie("value") }, { requiredKeys: [] }),
      )
      .map(([write, values]) => ({ script: write("write", values), values })),
  }));
  const property = fc.property(fc.array(call, { minLength: 1, maxLength: 2 }), (calls) => {
    const seen = read(calls.map(({ script }) => script).join("\n"), tools, { cut: TOKENS });
    expect(seen.calls.map(([, , values]) => values)).toEqual(calls.map(({ values }) => values));
    expect(seen.text.trim()).toBe("");
  });
  fc.assert(property, { seed: 1, numRuns: 500 });
});

test("no output in a closed fence is a call", () => {
  const property = fc.property(output, (text) => {
    const fenced = `~~~~~~~~\n${text.replaceAll("~", "")}\n~~~~~~~~`;
    expect(read(fenced, tools, { cut: TOKENS })).toEqual({ text: fenced, calls: [], whole: true });
  });
  fc.assert(property, { seed: 1, numRuns: 500 });
});

test("a long repetition gives no more than it was given", () => {
  const property = fc.property(
    output,
    fc.string({ unit: bit, minLength: 1, maxLength: 4 }),
    (start, unit) => {
      const text = start + unit.repeat(Math.ceil(100_000 / unit.length));
      const { text: said, calls } = read(text, tools, { cut: /(<\/?tool_call>|[^<]{1,8})/u });
      expect(said.length + calls.reduce((sum, [, json]) => sum + json.length, 0)).toBeLessThan(
        2 * text.length + 100,
      );
    },
  );
  fc.assert(property, { seed: 1, numRuns: 6 });
});

test("any output gives events in the promised order", async () => {
  let script = "";
  const model = scriptedModel(() => script, { delivery: "whole" });
  const settings = fc.record({
    toolChoice: fc.constantFrom("auto", "auto", "none", "required"),
    parallelToolCalls: fc.boolean(),
    stop: fc.constantFrom([], ["1\n"], ["<"]),
    maxTokens: fc.integer({ min: 1, max: 300 }),
    thinkingBudget: fc.option(fc.nat(40), { nil: undefined }),
  });
  const thoughts = fc.array(fc.oneof(output, fc.constantFrom("</think>", "<think>")), { maxLength: 3 });
  const property = fc.asyncProperty(thoughts, settings, async (pieces, request) => {
    script = pieces.join("");
    const { text, calls, reason } = joined(await eventsOf(model, { tools, ...request }));
    if (reason === "end") expect(text.trim()).not.toBe("");
    if (reason === "tools") expect(calls.length).toBeWithin(1, request.parallelToolCalls ? Infinity : 2);
  });
  await fc.assert(property, { seed: 1, numRuns: 200 });
});
