// Requests that between them draw every kind of reply and event from the server.

import { callText, framesOf, serving } from "./harness.ts";

const CALLS = `${callText("f", { a: 1 })}\n${callText("g", { input: "b" })}\n${callText("n__f", {})}`;
const CONTEXT = 2000;

function script(prompt) {
  if (prompt.endsWith("<think>\n")) return `Hm.\n</think>\n\nYes.\n\n${CALLS}`;
  return prompt.includes("<tools>") ? CALLS : "Yes, it is.";
}

const messages = [{ role: "user", content: "Hi" }];
const parameters = { type: "object" };
const f = { type: "function", name: "f", parameters, strict: false };
const g = { type: "custom", name: "g" };

/** For each path: a body, and further fields to try with it. */
const REQUESTS = {
  "/v1/chat/completions": [
    { messages, stream_options: { include_usage: true } },
    { logprobs: true, top_logprobs: 1, n: 2, timings_per_token: true, return_progress: true },
    { max_tokens: 3, stream_options: undefined },
    { tools: [{ function: f }, { type: "custom", custom: g }] },
    { tools: [{ function: f }], enable_thinking: false, parallel_tool_calls: false },
  ],
  "/v1/completions": [
    { prompt: "Hi" },
    {},
    { logprobs: 1, max_tokens: 2, timings_per_token: true, stream_options: { include_usage: true } },
  ],
  "/v1/responses": [
    { input: "Hi" },
    {
      tools: [f, g, { type: "namespace", name: "n", description: "", tools: [f] }],
      reasoning: { summary: "auto" },
    },
    {
      tools: [f],
      tool_choice: { type: "function", name: "f" },
      enable_thinking: false,
      max_output_tokens: 24,
    },
    { enable_thinking: false, max_output_tokens: 2 },
    { top_logprobs: 1, instructions: "Go.", temperature: 1, top_p: 1 },
    { max_output_tokens: 3 },
  ],
  "/v1/messages": [
    { messages, max_tokens: 999, thinking: { type: "adaptive" } },
    { tools: [{ name: "f", input_schema: parameters }] },
    {},
    { stop_sequences: ["s"] },
    {
      messages: [{ role: "user", content: "\u0001".repeat(CONTEXT - 30) }],
      ignore_eos: true,
      thinking: undefined,
    },
    { max_tokens: 3 },
  ],
};

export const BODIES = Object.entries(REQUESTS).map(([path, [body]]) => [path, body]);

/** With no keep-alives, which would come or not by the clock. */
export function sampleServer(output = script) {
  return serving(output, {
    model: { realTemplate: false, delivery: "whole", context: CONTEXT },
    limits: { keepAliveMs: 1e9, headersMs: 1e9 },
  });
}

/** Each has a `path`, and either `reply` or `event`. */
export async function sampleReplies(server) {
  const samples = [];
  const post = async (path, body) =>
    samples.push({ path, reply: await (await server.post(path, body)).json() });
  for (const [path, [body, ...variants]] of Object.entries(REQUESTS)) {
    for (const fields of variants) {
      await post(path, { ...body, ...fields });
      const stream = await (await server.post(path, { ...body, ...fields, stream: true })).text();
      for (const event of framesOf(stream)) samples.push({ path, event });
    }
  }
  await post("/v1/messages/count_tokens", { messages });
  await post("/v1/responses/input_tokens", { input: "Hi" });
  for (const path of ["/health", "/v1/models", "/v1/models/NAME"])
    samples.push({ path, reply: await (await fetch(server.url + path)).json() });
  return samples;
}
