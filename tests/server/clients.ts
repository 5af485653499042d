// One question in each API's words, asked through the official packages, and the reply in common terms.

import Anthropic from "@anthropic-ai/sdk";
import OpenAI from "openai";

export function clientsFor(url, apiKey = "none") {
  return {
    openai: new OpenAI({ baseURL: `${url}/v1`, apiKey, maxRetries: 0 }),
    anthropic: new Anthropic({ baseURL: url, apiKey, authToken: null, maxRetries: 0, timeout: 600_000 }),
  };
}

const HELLO = [{ role: "user", content: "Hello" }];

async function chat({ openai }, question, stream) {
  const { messages = HELLO, tools, choice, effort, budget, maxTokens, stop, schema, extra } = question;
  const body = {
    model: "any",
    messages,
    tools: tools?.map((tool) => ({ type: "function", function: tool })),
    tool_choice: choice?.name ? { type: "function", function: choice } : choice,
    reasoning_effort: effort,
    thinking_budget: budget,
    max_completion_tokens: maxTokens,
    stop,
    response_format: schema && { type: "json_schema", json_schema: { name: "answer", schema } },
    ...extra,
  };
  const pieces = [];
  let thinking = "";
  const reply = await (stream
    ? openai.chat.completions
        .stream({ ...body, stream_options: { include_usage: true } })
        .on("chunk", ({ choices }) => {
          const { content, reasoning_content: thought, tool_calls: calls } = choices[0]?.delta ?? {};
          thinking += thought ?? "";
          pieces.push(content ?? thought ?? calls?.[0].function.arguments ?? "");
        })
        .finalChatCompletion()
    : openai.chat.completions.create(body));
  const { message, finish_reason: reason } = reply.choices[0];
  const { prompt_tokens: prompt, completion_tokens: generated, prompt_tokens_details: details } = reply.usage;
  return {
    thinking: stream ? thinking : (message.reasoning_content ?? ""),
    text: message.content ?? "",
    calls: (message.tool_calls ?? []).map((call) => [
      call.function.name,
      JSON.parse(call.function.arguments),
    ]),
    reason: { stop: "end", tool_calls: "tools", length: "length" }[reason],
    usage: { prompt, cached: details.cached_tokens, generated },
    pieces,
    history: [
      {
        role: "assistant",
        content: message.content,
        reasoning_content: stream ? thinking : message.reasoning_content,
        tool_calls: message.tool_calls,
      },
      ...(message.tool_calls ?? []).map(({ id }) => ({ role: "tool", tool_call_id: id, content: "Done." })),
    ],
  };
}

async function responses({ openai }, question, stream) {
  const { messages = HELLO, tools, choice, effort, budget, maxTokens, stop, schema, extra } = question;
  const body = {
    model: "any",
    input: messages,
    tools: tools?.map((tool) => ({ type: "function", ...tool })),
    tool_choice: choice?.name ? { type: "function", ...choice } : choice,
    reasoning: { effort },
    thinking_budget: budget,
    max_output_tokens: maxTokens,
    stop,
    text: schema && { format: { type: "json_schema", name: "answer", schema } },
    ...extra,
  };
  const pieces = [];
  const reply = await (stream
    ? openai.responses
        .stream(body)
        .on("event", ({ delta }) => pieces.push(delta ?? ""))
        .finalResponse()
    : openai.responses.create(body));
  const calls = reply.output.filter(({ type }) => type === "function_call");
  const { input_tokens: prompt, output_tokens: generated, input_tokens_details: details } = reply.usage;
  return {
    thinking: reply.output.find(({ type }) => type === "reasoning")?.content[0].text ?? "",
    text: reply.output_text,
    calls: calls.map((call) => [call.name, JSON.parse(call.arguments)]),
    reason: reply.status === "incomplete" ? "length" : calls.length > 0 ? "tools" : "end",
    usage: { prompt, cached: details.cached_tokens, generated },
    pieces,
    history: [
      ...reply.output,
      ...calls.map(({ call_id }) => ({ type: "function_call_output", call_id, output: "Done." })),
    ],
  };
}

async function messages({ anthropic }, question, stream) {
  const { messages = HELLO, tools, choice, effort, budget, maxTokens = 4000, stop, schema, extra } = question;
  const body = {
    model: "any",
    messages,
    tools: tools?.map(({ name, parameters, strict }) => ({ name, input_schema: parameters, strict })),
    tool_choice: choice?.name
      ? { type: "tool", ...choice }
      : choice && { type: choice.replace("required", "any") },
    thinking: budget ? { type: "enabled", budget_tokens: budget } : { type: "adaptive" },
    output_config: { effort, format: schema && { type: "json_schema", schema } },
    max_tokens: maxTokens,
    stop_sequences: stop,
    ...extra,
  };
  const pieces = [];
  const reply = await (stream
    ? anthropic.messages
        .stream(body)
        .on("streamEvent", ({ delta }) =>
          pieces.push(delta?.text ?? delta?.thinking ?? delta?.partial_json ?? ""),
        )
        .finalMessage()
    : anthropic.messages.create(body));
  const calls = reply.content.filter(({ type }) => type === "tool_use");
  const results = calls.map(({ id }) => ({ type: "tool_result", tool_use_id: id, content: "Done." }));
  const { input_tokens: fresh, cache_read_input_tokens: cached, output_tokens: generated } = reply.usage;
  return {
    thinking: reply.content.map((block) => block.thinking ?? "").join(""),
    text: reply.content.map((block) => block.text ?? "").join(""),
    calls: calls.map(({ name, input }) => [name, input]),
    reason: {
      end_turn: "end",
      tool_use: "tools",
      max_tokens: "length",
      stop_sequence: `stop at ${reply.stop_sequence}`,
    }[reply.stop_reason],
    usage: { prompt: fresh + cached, cached, generated },
    pieces,
    history: [
      { role: "assistant", content: reply.content },
      ...(calls.length > 0 ? [{ role: "user", content: results }] : []),
    ],
  };
}

/** Each API, streamed and not. A reply's `history` is the turn as that API takes it back, with its calls answered. */
export const WAYS = [chat, responses, messages].flatMap((api) =>
  [false, true].map((stream) => ({
    api: api.name,
    stream,
    name: `${api.name}${stream ? ", streamed" : ""}`,
    ask: (clients, question = {}) => api(clients, question, stream),
  })),
);
