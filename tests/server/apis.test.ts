// What each API has of its own.

import { afterAll, describe, expect, test } from "bun:test";
import { encode } from "fast-png";
import { clientsFor } from "./clients.ts";
import { callText, framesOf, serving } from "./harness.ts";

let answer = "";
const server = serving((prompt) => (prompt.endsWith("<think>\n") ? `Hm.\n</think>\n\n${answer}` : answer), {
  model: { vision: true },
});
afterAll(() => server[Symbol.asyncDispose]());
const { runner } = server;
const { openai, anthropic } = clientsFor(server.url);
const messages = [{ role: "user", content: "Hello" }];
const text = (text) => ({ type: "text", text });
const PATCH = '*** Begin\n+\t"naïve" \\u0041 \u0001🦩\n*** End';
const PNG = Buffer.from(encode({ width: 8, height: 8, channels: 3, data: new Uint8Array(192) })).toString(
  "base64",
);
const URL = `data:image/png;base64,${PNG}`;

describe("chat completions", () => {
  test("settings reach the job, and each of n choices has its own seed", async () => {
    answer = "Yes.";
    const settings = {
      temperature: 0.5,
      top_p: 0.9,
      top_k: -1,
      min_p: 0.1,
      repetition_penalty: 1.1,
      seed: 7,
    };
    const body = {
      model: "a\r\nb",
      messages,
      n: 2,
      stop: null,
      presence_penalty: 1,
      frequency_penalty: 2,
      ...settings,
    };
    const reply = await openai.chat.completions
      .stream({ ...body, stream_options: { include_usage: true } })
      .finalChatCompletion();
    expect(reply.model).toBe("a\r\nb");
    expect(reply.choices.map(({ index, message }) => [index, message.content])).toEqual([
      [0, "Yes."],
      [1, "Yes."],
    ]);
    const sampling = {
      temperature: 0.5,
      topP: 0.9,
      topK: 0,
      minP: 0.1,
      repetitionPenalty: 1.1,
      presencePenalty: 1,
      frequencyPenalty: 2,
    };
    expect(runner.jobs.slice(-2).map((job) => job.sampling)).toEqual(
      [7, 8].map((seed) => ({ ...sampling, seed })),
    );
    expect(reply.usage).toMatchObject({
      prompt_tokens: runner.jobs.at(-1).prompt.length,
      completion_tokens: 2 * runner.outputs.at(-1).length,
    });
  });

  test("log-probabilities spell the answer, streamed or not", async () => {
    answer = "Né 🦩";
    const body = { model: "m", messages, logprobs: true, top_logprobs: 2 };
    const { logprobs } = (await openai.chat.completions.create(body)).choices[0];
    expect(Buffer.from(logprobs.content.flatMap(({ bytes }) => bytes)).toString()).toBe(answer);
    expect(logprobs.content[0].top_logprobs.map(({ logprob }) => logprob)).toEqual([-0.25, -1.25]);
    expect((await openai.chat.completions.stream(body).finalChatCompletion()).choices[0].logprobs).toEqual(
      logprobs,
    );
  });

  test("the template's switch, a continued message and ignore_eos", async () => {
    answer = " blue";
    await openai.chat.completions.create({
      messages: [
        { role: "developer", content: "Be brief." },
        ...messages,
        { role: "assistant", content: "It is" },
      ],
      chat_template_kwargs: { enable_thinking: false },
      continue_final_message: true,
      ignore_eos: true,
      max_tokens: 30,
    });
    expect(runner.prompts.at(-1)).toMatch(/system\nBe brief\.<.*<\/think>\n\nIt is$/s);
    expect(runner.outputs.at(-1)).toHaveLength(30);
  });

  test("each chunk can carry the token count so far", async () => {
    answer = "One two three.";
    const body = { messages, stream: true, timings_per_token: true };
    const frames = framesOf(await (await server.post("/v1/chat/completions", body)).text());
    const counts = frames.map(({ timings }) => timings.predicted_n);
    expect(counts).toEqual(counts.toSorted((a, b) => a - b));
    expect(new Set(counts).size).toBeGreaterThan(3);
    expect(counts.at(-1)).toBe(runner.outputs.at(-1).length);
  });

  test("a stream can report its prefill, and does so only when asked", async () => {
    await using slow = serving("Hm.</think>Yes.", { model: { prefillMs: 120 } });
    const progressOf = async (path, body) =>
      framesOf(await (await slow.post(path, { ...body, stream: true })).text()).flatMap(
        ({ prompt_progress }) => prompt_progress ?? [],
      );
    const [chat, plain, unasked] = await Promise.all([
      progressOf("/v1/chat/completions", { messages, return_progress: true }),
      progressOf("/v1/completions", { prompt: "One two three four", return_progress: true }),
      progressOf("/v1/chat/completions", { messages }),
    ]);
    expect(unasked).toEqual([]);
    for (const reports of [chat, plain]) {
      const done = reports.map(({ processed }) => processed);
      expect(done).toEqual(done.toSorted((a, b) => a - b));
      expect(done.at(-1)).toBeWithin(1, reports[0].total + 1);
    }
  });

  test("a history with a broken call still renders", async () => {
    const call = { id: "c", function: { name: "f", arguments: '{"cut": "sho' } };
    const history = [
      { role: "assistant", content: null, tool_calls: [call] },
      { role: "tool", tool_call_id: "c", content: [{ type: "file" }] },
    ];
    await openai.chat.completions.create({ messages: [...messages, ...history] });
    expect(runner.prompts.at(-1)).toMatch(/\{"cut": "sho.*Left out: stored/s);
  });

  test("a custom tool gets free text", async () => {
    answer = callText("patch", { input: PATCH });
    const reply = await openai.chat.completions.create({
      messages,
      tools: [{ type: "custom", custom: { name: "patch" } }],
    });
    expect(reply.choices[0].message.tool_calls).toMatchObject([
      { type: "custom", custom: { name: "patch", input: PATCH } },
    ]);
  });
});

describe("completions", () => {
  test("take text, token ids or several prompts, with no template", async () => {
    answer = " upon a time";
    const reply = await openai.completions.create({ prompt: [[79, 110], [65]], logprobs: 1 });
    expect(runner.prompts.slice(-2)).toEqual(["On", "A"]);
    expect(reply.choices.map(({ text, finish_reason }) => text + finish_reason)).toEqual(
      Array(2).fill(`${answer}stop`),
    );
    const { tokens, text_offset } = reply.choices[0].logprobs;
    expect(text_offset.map((at, i) => answer.slice(at, text_offset[i + 1]))).toEqual(tokens);

    const chunks = await Array.fromAsync(
      await openai.completions.create({ prompt: "Once", stop: " a ", stream: true }),
    );
    expect(chunks.map(({ choices }) => choices[0].text).join("")).toBe(" upon");
    expect(runner.jobs.at(-1).maxTokens).toBe(16);
  });
});

describe("responses", () => {
  const parameters = { type: "object", properties: { n: { type: "integer" } } };
  const tools = [
    {
      type: "namespace",
      name: "mcp__files__",
      description: "",
      tools: [{ type: "function", name: "read", parameters }],
    },
    {
      type: "custom",
      name: "patch",
      format: { type: "grammar", syntax: "lark", definition: 'start: hunk+\nhunk: /[^\\n]+/ | "\\n"' },
    },
    { type: "web_search", external_web_access: false },
  ];

  test("a request as Codex sends it, and its output handed back", async () => {
    answer = `${callText("mcp__files__read", { n: 2 })}\n${callText("patch", { input: PATCH })}`;
    const developer = (...texts) => ({
      type: "message",
      role: "developer",
      content: texts.map((text) => ({ type: "input_text", text })),
    });
    const input = [developer("Second."), developer("Third.", "Fourth."), ...messages];
    const body = {
      instructions: "First.",
      input,
      tools,
      reasoning: { summary: "auto" },
      include: ["reasoning.encrypted_content"],
    };
    const events = [];
    const { output } = await openai.responses
      .stream(body)
      .on("event", (event) => events.push(event))
      .finalResponse();
    const prompt = runner.prompts.at(-1);
    expect(prompt).toMatch(/start: hunk\+.*First\.\s+Second\.\s+Third\.\nFourth\./s);
    expect(prompt).not.toContain("web_search");
    expect(output).toMatchObject([
      { type: "reasoning", summary: [{ type: "summary_text", text: "Hm." }] },
      { type: "function_call", namespace: "mcp__files__", name: "read", arguments: '{"n":2}' },
      { type: "custom_tool_call", name: "patch", input: PATCH },
    ]);
    expect(events.map((event) => event.sequence_number)).toEqual([...events.keys()]);
    const deltas = events.filter(({ type }) => type === "response.custom_tool_call_input.delta");
    expect(deltas.length).toBeGreaterThan(1);
    expect(deltas.map(({ delta }) => delta).join("")).toBe(PATCH);

    const results = [
      { type: "custom_tool_call_output", call_id: output[2].call_id, output: "patched" },
      {
        type: "function_call_output",
        call_id: output[1].call_id,
        output: [{ type: "input_text", text: "read" }],
      },
    ];
    const stripped = { ...output[0], summary: [] };
    await openai.responses.create({
      ...body,
      input: [...input, stripped, ...output.slice(1), { type: "web_search_call" }, ...results],
    });
    expect(runner.prompts.at(-1)).toStartWith(`${prompt}Hm.\n</think>\n\n${answer}<|im_end|>`);
    expect(runner.prompts.at(-1)).toMatch(/<tool_response>\nread\n.*<tool_response>\npatched\n/s);
  });

  test("a call that the limit cuts short is never announced as done", async () => {
    answer = callText("patch", { input: "long ".repeat(100) });
    const body = { input: "Go", tools, max_output_tokens: 80, stream: true };
    const frames = framesOf(await (await server.post("/v1/responses", body)).text());
    expect(
      frames.filter(({ type }) => type === "response.output_item.done").map(({ item }) => item.type),
    ).toEqual(["reasoning"]);
    expect(frames.at(-1)).toMatchObject({
      type: "response.incomplete",
      response: {
        incomplete_details: { reason: "max_output_tokens" },
        output: [{}, { status: "incomplete" }],
      },
    });
  });

  test("allowed_tools narrows the list, and tokens are counted", async () => {
    const body = {
      input: "Go",
      tools,
      tool_choice: { type: "allowed_tools", mode: "auto", tools: [{ type: "custom", name: "patch" }] },
    };
    const { usage } = await openai.responses.create({ ...body, max_output_tokens: 1 });
    expect(runner.prompts.at(-1)).toContain('"patch"');
    expect(runner.prompts.at(-1)).not.toContain("mcp__files");
    expect((await openai.responses.inputTokens.count(body)).input_tokens).toBe(usage.input_tokens);
  });
});

describe("messages", () => {
  const base = { model: "claude-anything", max_tokens: 100, messages };

  test("there is no thinking unless it is asked for, and tokens are counted", async () => {
    answer = "Yes.";
    expect((await anthropic.messages.create(base)).content).toMatchObject([text("Yes.")]);
    expect(await anthropic.messages.countTokens({ model: "m", messages })).toEqual({
      input_tokens: runner.jobs.at(-1).prompt.length,
    });
  });

  test("omitted thinking comes back through its signature", async () => {
    answer = callText("f", {});
    const tools = [
      { name: "f", input_schema: { type: "object" } },
      { type: "tool_search_tool_regex_20251119", name: "tool_search_tool_regex" },
    ];
    const body = { ...base, tools, thinking: { type: "adaptive", display: "omitted" } };
    const { content } = await anthropic.messages.stream(body).finalMessage();
    expect(content[0]).toMatchObject({ type: "thinking", thinking: "" });
    const result = {
      type: "tool_result",
      tool_use_id: content[1].id,
      is_error: true,
      content: [{ type: "document", source: { type: "file", file_id: "a" } }],
    };
    const turns = [
      { role: "assistant", content: [{ type: "redacted_thinking", data: "x" }, ...content] },
      { role: "user", content: [result, text("Go on.")] },
    ];
    await anthropic.messages.create({ ...body, messages: [...messages, ...turns] });
    expect(runner.prompts.at(-1)).toMatch(/<think>\nHm\.\n.*The tool failed\.\n\[Left out: stored.*Go on\./s);
  });

  test("a limit of 0 reads the prompt and says nothing", async () => {
    const reply = await anthropic.messages.create({ ...base, max_tokens: 0 });
    expect([reply.content, reply.stop_reason, runner.jobs.at(-1).maxTokens]).toEqual([[], "max_tokens", 1]);
  });

  test("a last assistant message is continued", async () => {
    answer = "B)";
    const reply = await anthropic.messages.create({
      ...base,
      messages: [...messages, { role: "assistant", content: "It is (" }],
    });
    expect(runner.prompts.at(-1)).toEndWith("It is (");
    expect(reply.content).toMatchObject([text("B)")]);
  });

  test("the billing header does not spoil the cache", async () => {
    const rules = { ...text("Follow the rules. ".repeat(200)), cache_control: { type: "ephemeral" } };
    const ask = (cch) =>
      anthropic.messages.create({
        ...base,
        system: [text(`x-anthropic-billing-header: cch=${cch};`), rules],
      });
    await ask(11111);
    const { usage } = await ask(22222);
    expect(usage.cache_read_input_tokens).toBeGreaterThan(19 * usage.input_tokens);
  });
});

test("both packages list the model, and find it under any name", async () => {
  expect((await openai.models.list()).data).toMatchObject([{ id: "scripted", object: "model" }]);
  expect(await Array.fromAsync(anthropic.models.list())).toMatchObject([
    { type: "model", max_input_tokens: 262144 },
  ]);
  expect((await openai.models.retrieve("some/name")).id).toBe("some/name");
});

test("images are taken from users and from tools on every API", async () => {
  const part = { type: "image_url", image_url: { url: URL } };
  const input = { type: "input_image", image_url: URL.replaceAll("=", "%3D") };
  const block = {
    type: "image",
    source: { type: "base64", media_type: "image/png", data: PNG.replace(/.{20}/g, "$&\r\n") },
  };
  const user = (...content) => ({ role: "user", content });
  for (const [path, body] of Object.entries({
    "/v1/chat/completions": { messages: [user(part), { role: "tool", content: [part] }] },
    "/v1/responses": { input: [user(input), { type: "function_call_output", output: [input] }] },
    "/v1/messages": { messages: [user(block), user({ type: "tool_result", content: [block] })] },
  })) {
    expect((await server.post(path, body)).status).toBe(200);
    expect(runner.jobs.at(-1).images).toHaveLength(2);
  }
});
