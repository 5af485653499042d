// Histories that the client asks to have shortened.

import { afterAll, describe, expect, test } from "bun:test";
import { serving } from "./harness.ts";

const CONTEXT = 2000;
const server = serving("Yes.", { model: { delivery: "whole", context: CONTEXT } });
afterAll(() => server[Symbol.asyncDispose]());

async function send(path, body) {
  const response = await server.post(path, { think: false, ...body });
  return { status: response.status, body: await response.json(), prompt: server.runner.prompts.at(-1) };
}

const numbers = (prompt, word) =>
  [...prompt.matchAll(new RegExp(`${word}-(\\d+)`, "g"))].map(([, n]) => Number(n));
const range = (from, to) => Array.from({ length: to - from }, (_, i) => from + i);
const FILLER = "1".repeat(200);

describe("truncation", () => {
  const turns = (count) =>
    range(0, count).flatMap((i) => [
      { role: "user", content: `ask-${i} ${FILLER}` },
      { role: "assistant", content: `say-${i}` },
    ]);
  const truncated = (input) => send("/v1/responses", { input, instructions: "Stay.", truncation: "auto" });

  test("changes nothing in a prompt that fits, and is never the default", async () => {
    expect(numbers((await truncated(turns(7))).prompt, "ask")).toEqual(range(0, 7));
    expect((await send("/v1/responses", { input: turns(20) })).body.error.code).toBe(
      "context_length_exceeded",
    );
  });

  test("drops the fewest old turns that leave room for the reply", async () => {
    const { body, prompt } = await truncated(turns(20).slice(0, -1));
    const kept = numbers(prompt, "ask");
    expect([kept, numbers(prompt, "say")]).toEqual([range(kept[0], 20), range(kept[0], 19)]);
    expect(body.usage.input_tokens).toBeWithin(0.75 * CONTEXT - 250, 0.75 * CONTEXT + 1);
    expect([prompt.includes("Stay."), body.truncation]).toEqual([true, "auto"]);
  });

  test("keeps an agent's task, and each call with its result", async () => {
    const steps = range(0, 20).flatMap((i) => [
      { type: "function_call", call_id: `c${i}`, name: `call-${i}`, arguments: "{}" },
      { type: "function_call_output", call_id: `c${i}`, output: `result-${i} ${FILLER}` },
    ]);
    const { prompt } = await truncated([{ role: "user", content: "The task." }, ...steps]);
    expect(prompt).toContain("The task.");
    expect(numbers(prompt, "result")).toEqual(numbers(prompt, "call"));
    expect(numbers(prompt, "result").at(-1)).toBe(19);
    expect((await truncated(FILLER.repeat(20))).status).toBe(400);
  });
});

describe("context edits", () => {
  const steps = range(0, 5).flatMap((i) => [
    {
      role: "assistant",
      content: [{ type: "tool_use", id: `c${i}`, name: `f${i}`, input: { a: `input-${i}` } }],
    },
    {
      role: "user",
      content: [{ type: "tool_result", tool_use_id: `c${i}`, content: `result-${i} ${FILLER}` }],
    },
  ]);
  const edited = (edit, messages = [{ role: "user", content: "Go" }, ...steps]) =>
    send("/v1/messages", { messages, context_management: { edits: [edit] } });
  const tokens = (value) => ({ type: "input_tokens", value });
  const uses = (value) => ({ type: "tool_uses", value });
  const ALL = range(0, 5);

  test.each([
    [{}, ALL, ALL],
    [{ trigger: uses(5) }, ALL, ALL],
    [{ trigger: uses(4) }, [2, 3, 4], ALL],
    [{ trigger: tokens(500), keep: uses(1), exclude_tools: ["f1"] }, [1, 4], ALL],
    [{ trigger: tokens(500), clear_tool_inputs: true }, [2, 3, 4], [2, 3, 4]],
    [{ trigger: tokens(500), clear_tool_inputs: ["f1", "f4"] }, [2, 3, 4], [0, 2, 3, 4]],
    [{ trigger: tokens(500), clear_at_least: tokens(600) }, ALL, ALL],
  ])("clearing tool uses with %j keeps the results %j and the inputs %j", async (fields, results, inputs) => {
    const { prompt, body } = await edited({ type: "clear_tool_uses_20250919", ...fields });
    expect([numbers(prompt, "result"), numbers(prompt, "input")]).toEqual([results, inputs]);
    expect(body.context_management?.applied_edits[0].cleared_tool_uses ?? 0).toBe(5 - results.length);
  });

  test("the thoughts of the last so many turns stay", async () => {
    const talk = range(0, 4).flatMap((i) => [
      {
        role: "assistant",
        content: [
          { type: "thinking", thinking: `thought-${i}` },
          { type: "text", text: "So." },
        ],
      },
      { role: "user", content: "And?" },
    ]);
    const edit = { type: "clear_thinking_20251015", keep: { type: "thinking_turns", value: 3 } };
    expect(numbers((await edited(edit, talk)).prompt, "thought")).toEqual([2, 3]);
  });

  test("a compaction is refused by name, once it is due", async () => {
    const asks = [
      (value) => edited({ type: "compact_20260112", trigger: value && tokens(value) }),
      (value) =>
        send("/v1/responses", {
          input: FILLER,
          context_management: [{ type: "compaction", compact_threshold: value }],
        }),
    ];
    for (const ask of asks) {
      expect([(await ask()).status, (await ask(1900)).status]).toEqual([200, 200]);
      expect((await ask(100)).body.error.message).toContain("context_management");
    }
  });
});
