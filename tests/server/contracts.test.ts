// What the official packages say of their APIs in words, which their types cannot enforce.

import { afterAll, expect, test } from "bun:test";
import { clientsFor } from "./clients.ts";
import { callText, framesOf, serving } from "./harness.ts";

const CONTEXT = 4000;
let answer = "Yes.";
const server = serving((prompt) => (prompt.endsWith("<think>\n") ? `Hm.\n</think>\n\n${answer}` : answer), {
  model: { context: CONTEXT, delivery: "whole" },
  limits: { keepAliveMs: 1e9 },
});
afterAll(() => server[Symbol.asyncDispose]());
const { openai, anthropic } = clientsFor(server.url);
const messages = [{ role: "user", content: "Hello" }];
const streamed = async (path, body) =>
  framesOf(await (await server.post(path, { ...body, stream: true })).text());
/** Deltas count once, however many there are. */
const orderOf = (frames) => frames.map(({ type }) => type).filter((type, i, all) => type !== all[i - 1]);

test("each request has an id of its own, which the packages and the log show", async () => {
  const refused = await anthropic.messages.create({ max_tokens: 1 }).catch((error) => error);
  const stream = await anthropic.messages.create({ messages, stream: true }).withResponse();
  await Array.fromAsync(stream.data);
  const ids = [
    refused.requestID,
    (await openai.chat.completions.create({ messages }))._request_id,
    (await openai.responses.create({}).catch((error) => error)).requestID,
    (await anthropic.messages.countTokens({ messages }))._request_id,
    stream.request_id,
  ];
  expect(refused.error.request_id).toBe(ids[0]);
  expect(new Set(ids).size).toBe(5);
  for (const id of ids) expect(server.log.filter((line) => line.includes(id))).toHaveLength(1);
});

test("a 405 names the method that is allowed", async () => {
  expect((await fetch(`${server.url}/v1/messages`)).headers.get("allow")).toBe("POST");
});

test.each([
  ["/v1/chat/completions", "messages", (content) => [{ role: "user", content }]],
  ["/v1/completions", "prompt", String],
  ["/v1/responses", "input", String],
])("%s blames %s for a prompt that is too long", async (path, param, wrap) => {
  const { error } = await (await server.post(path, { [param]: wrap("long ".repeat(CONTEXT)) })).json();
  expect(error).toMatchObject({ code: "context_length_exceeded", param });
});

test("with include_usage, every chunk but the last has a null usage, and without it none has one", async () => {
  const frames = await streamed("/v1/chat/completions", {
    messages,
    stream_options: { include_usage: true },
  });
  expect(frames.pop()).toMatchObject({ choices: [], usage: { total_tokens: expect.any(Number) } });
  expect(new Set(frames.map(({ usage }) => usage))).toEqual(new Set([null]));
  expect((await streamed("/v1/chat/completions", { messages })).some((frame) => "usage" in frame)).toBe(
    false,
  );
});

test("a completion's likeliest tokens include the chosen one", async () => {
  answer = "Yes.";
  const { logprobs } = (await openai.completions.create({ prompt: "Go", logprobs: 0 })).choices[0];
  expect(logprobs.tokens.join("")).toBe(answer);
  expect(logprobs.top_logprobs).toEqual(logprobs.tokens.map((token) => ({ [token]: -0.25 })));
});

test("a response has its opaque thinking unasked, and a time once it is completed", async () => {
  answer = "Yes.";
  const reply = await openai.responses.create({ input: "Go", reasoning: { generate_summary: "auto" } });
  expect(reply.output[0].summary).toEqual([{ type: "summary_text", text: "Hm." }]);
  expect(reply.completed_at).toBeGreaterThanOrEqual(reply.created_at);
  const history = [{ ...reply.output[0], summary: [] }, reply.output[1]];
  const cut = await openai.responses.create({ input: [...messages, ...history], max_output_tokens: 1 });
  expect(server.runner.prompts.at(-1)).toContain("<think>\nHm.\n</think>\n\nYes.");
  expect(cut.completed_at).toBeNull();
});

test("a message tells a full context from max_tokens", async () => {
  answer = "Yes.";
  const room = CONTEXT - (await anthropic.messages.countTokens({ messages })).input_tokens;
  const reasonAt = async (max_tokens) =>
    (await anthropic.messages.create({ messages, max_tokens, ignore_eos: true })).stop_reason;
  expect([await reasonAt(room), await reasonAt(room + 1)]).toEqual([
    "max_tokens",
    "model_context_window_exceeded",
  ]);
});

test("a tool result whose status is failed is an error", async () => {
  const content = [{ type: "tool_result", status: "failed", content: "No disk." }];
  await anthropic.messages.create({ max_tokens: 1, messages: [...messages, { role: "user", content }] });
  expect(server.runner.prompts.at(-1)).toContain("The tool failed.\nNo disk.");
});

test("events come in each API's order", async () => {
  answer = `Look.\n\n${callText("f", { a: 1 })}`;
  const block = ["content_block_start", "content_block_delta", "content_block_stop"];
  const asked = { messages, thinking: { type: "adaptive" }, tools: [{ name: "f", input_schema: {} }] };
  expect(orderOf(await streamed("/v1/messages", asked))).toEqual([
    ...["message_start", ...block, ...block, ...block],
    ...["message_delta", "message_stop"],
  ]);

  const item = (...events) => ["output_item.added", ...events, "output_item.done"];
  const part = (kind) => item("content_part.added", `${kind}.delta`, `${kind}.done`, "content_part.done");
  const events = [
    ...["created", "in_progress", ...part("reasoning_text"), ...part("output_text")],
    ...[...item("function_call_arguments.delta", "function_call_arguments.done"), "completed"],
  ];
  expect(
    orderOf(await streamed("/v1/responses", { input: "Go", tools: [{ type: "function", name: "f" }] })),
  ).toEqual(events.map((name) => `response.${name}`));
});
