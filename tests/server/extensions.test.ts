// Other servers' spellings of a setting, each of which must do what the usual one does.

import { expect, test } from "bun:test";
import { messages as anthropic } from "../../src/server/anthropic/messages-request.ts";
import { DEFAULT_LIMITS as limits } from "../../src/server/http/limits.ts";
import { chatCompletions } from "../../src/server/openai/chat-request.ts";

const messages = [{ role: "user", content: "Hello" }];
const schema = { type: "array" };
const last = (fields) => ({ messages: [...messages, { role: "assistant", content: "It", ...fields }] });
const thought = { messages: [{}, { reasoning: "Hm." }] };

test.each([
  [{ repeat_penalty: 1.5 }, { sampling: { repetitionPenalty: 1.5 } }],
  [{ enable_thinking: false, reasoning_effort: "high" }, { effort: "none" }],
  [{ reasoning: { enabled: false } }, { effort: "none" }],
  [{ reasoning: { effort: "low", max_tokens: 9 } }, { effort: "low", thinkingBudget: 9 }],
  [
    { chat_template_kwargs: { reasoning_effort: "low", thinking_budget: 9 } },
    { effort: "low", thinkingBudget: 9 },
  ],
  [{ response_format: { type: "json_object", schema } }, { schema }],
  [
    { max_tokens: -1, thinking_budget: -1 },
    { maxTokens: undefined, thinkingBudget: undefined },
  ],
  [last({ prefix: true }), { continueLast: true }],
  [last({ reasoning: "Hm." }), thought],
  [last({ content: [{ type: "thinking", thinking: "Hm." }] }), thought],
  [
    last({ function_call: { name: "f", arguments: { a: 1 } } }),
    { messages: [{}, { toolCalls: [{ arguments: { a: 1 } }] }] },
  ],
])("a chat completion reads %j", (fields, request) => {
  expect(chatCompletions({ messages, ...fields }, { limits }).requests).toMatchObject([request]);
});

test.each([
  [{ output_format: { type: "json_schema", schema } }, { schema }],
  [{ enable_thinking: true }, { effort: undefined }],
  [{ thinking_budget: 9 }, { effort: undefined, thinkingBudget: 9 }],
  [
    { min_p: 0.5, seed: 3, ignore_eos: true },
    { sampling: { minP: 0.5, seed: 3 }, ignoreEnd: true },
  ],
])("a message reads %j", (fields, request) => {
  expect(anthropic({ messages, ...fields }, { limits }).requests).toMatchObject([request]);
});
