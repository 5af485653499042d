// A field that would change the answer is honoured, or refused by name.

import { afterAll, describe, expect, test } from "bun:test";
import { readFileSync } from "node:fs";
import { encode } from "fast-png";
import { MessagesBody } from "../../src/server/anthropic/messages-request.ts";
import { foreignField } from "../../src/server/api/foreign-fields.ts";
import { ChatBody } from "../../src/server/openai/chat-request.ts";
import { CompletionsBody } from "../../src/server/openai/completions-request.ts";
import { ResponsesBody } from "../../src/server/openai/responses-request.ts";
import { serving } from "./harness.ts";

const [CHAT, RESPONSES, MESSAGES, PLAIN] = ["chat/completions", "responses", "messages", "completions"];
const question = [{ role: "user", content: "Hello" }];
const BODIES = {
  [CHAT]: { messages: question },
  [RESPONSES]: { input: question },
  [MESSAGES]: { messages: question },
  [PLAIN]: { prompt: "Hello" },
};

const server = serving((prompt) => (prompt.endsWith("<think>\n") ? "Secret.\n</think>\n\n1 2 3" : "1 2 3"), {
  model: { delivery: "whole", vision: true },
});
afterAll(() => server[Symbol.asyncDispose]());

async function send(api, fields) {
  const response = await server.post(`/v1/${api}`, { ...BODIES[api], ...fields });
  const { jobs, prompts } = server.runner;
  return { status: response.status, text: await response.text(), job: jobs.at(-1), prompt: prompts.at(-1) };
}

describe.each(Object.keys(BODIES))("on /v1/%s", (api) => {
  test.each([
    [{ n_predict: 20 }, { maxTokens: 20 }],
    [{ num_predict: 20 }, { maxTokens: 20 }],
    [{ max_tokens: 20 }, { maxTokens: 20 }],
    [{ max_new_tokens: 20 }, { maxTokens: 20 }],
    [{ max_completion_tokens: 20, max_tokens: 30 }, { maxTokens: 20 }],
    [{ max_output_tokens: 20 }, { maxTokens: 20 }],
    [{ logit_bias: { 5: -2.5 } }, { logitBias: new Map([[5, -2.5]]) }],
    [{ logit_bias: [[5, false]] }, { logitBias: new Map([[5, -100]]) }],
    [{ do_sample: false }, { sampling: { temperature: 0 } }],
    [{ repeat_penalty: 1.1, repeat_last_n: 32 }, { sampling: { repetitionPenalty: 1.1, penaltyWindow: 32 } }],
    [{ repeat_penalty: 1.1, repeat_last_n: 0 }, { sampling: { repetitionPenalty: 1, presencePenalty: 0 } }],
    [{ options: { top_k: 3, num_predict: 20 } }, { sampling: { topK: 3 }, maxTokens: 20 }],
    [{ extra_body: { top_k: 3, min_p: 0.5 }, top_k: 4 }, { sampling: { topK: 4, minP: 0.5 } }],
  ])("%j is honoured", async (fields, job) => {
    expect(await send(api, fields)).toMatchObject({ status: 200, job });
  });

  test("stop strings are taken under either name", async () => {
    for (const fields of [{ stop: "2" }, { stop_sequences: ["2"] }])
      expect((await send(api, fields)).text).toContain('"1 "');
  });

  test("a temperature of 0 is greedy, unless a penalty is asked for", async () => {
    const greedy = { temperature: 0, enable_thinking: false };
    expect((await send(api, greedy)).job.sampling).not.toHaveProperty("presencePenalty");
    expect((await send(api, { ...greedy, presence_penalty: 1 })).job.sampling.presencePenalty).toBe(1);
  });

  test.each([
    ["typical_p", 1, 0.9],
    ["mirostat", 0, 2],
    ["top_n_sigma", -1, 1],
    ["dry_multiplier", 0, 0.8],
    ["xtc_probability", 0, 0.5],
    ["min_tokens", 0, 5],
    ["stop_token_ids", [], [5]],
    ["bad_words", null, ["a"]],
    ["include_stop_str_in_output", false, true],
    ["use_beam_search", false, true],
    ["best_of", 1, 2],
    ["prompt_logprobs", null, 0],
    ["chat_template", "", "{{ messages }}"],
    ["reasoning_format", "auto", "none"],
    ["modalities", ["text"], ["text", "audio"]],
    ["web_search_options", null, {}],
    ["mcp_servers", [], [{}]],
    ["lora", [], [{ id: 0 }]],
  ])("%s is taken as %j, and refused as %j", async (name, idle, active) => {
    expect((await send(api, { [name]: idle })).status).toBe(200);
    expect(await send(api, { [name]: active })).toMatchObject({
      status: 400,
      text: expect.stringContaining(`${name} is `),
    });
  });
});

describe.each([CHAT, RESPONSES, MESSAGES])("thinking on /v1/%s", (api) => {
  const thinks = async (fields) => (await send(api, fields)).prompt.endsWith("<think>\n");

  test.each([
    (on) => ({ think: on }),
    (on) => ({ think: on ? "low" : "none" }),
    (on) => ({ thinking: on }),
    (on) => ({ thinking: { type: on ? "enabled" : "disabled" } }),
    (on) => ({ reasoning: { enabled: on } }),
    (on) => ({ reasoning_effort: on ? "low" : "none" }),
    (on) => ({ chat_template_kwargs: { thinking: on } }),
  ])("switch %# works both ways", async (fields) => {
    expect([await thinks(fields(true)), await thinks(fields(false))]).toEqual([true, false]);
  });

  test.each(["thinking_token_budget", "thinking_budget_tokens", "reasoning_budget"])(
    "%s is a budget",
    async (name) => {
      expect((await send(api, { [name]: 1 })).text).toContain('"S"');
    },
  );

  test.each([{ include_reasoning: false }, { reasoning: { exclude: true } }])(
    "%j hides it",
    async (fields) => {
      expect((await send(api, { think: true })).text).toContain("Secret");
      expect((await send(api, { think: true, ...fields })).text).not.toContain("Secret");
    },
  );

  test.each([
    (keep) => ({ preserve_thinking: keep }),
    (keep) => ({ chat_template_kwargs: { preserve_thinking: keep } }),
    (keep) => ({ thinking: { type: "enabled", clear_thinking: !keep } }),
    (keep) => ({ reasoning: { context: keep ? "all_turns" : "current_turn" } }),
    ...(api === MESSAGES
      ? [
          (keep) => ({
            context_management: { edits: [{ type: "clear_thinking_20251015", keep: keep ? "all" : null }] },
          }),
        ]
      : []),
  ])("switch %# keeps or drops earlier thoughts", async (fields) => {
    const history = [...question, { role: "assistant", content: "<think>Earlier</think>Hi" }, ...question];
    const keeps = async (keep) =>
      (
        await send(api, { [api === RESPONSES ? "input" : "messages"]: history, ...fields(keep) })
      ).prompt.includes("Earlier");
    expect([await keeps(true), await keeps(false)]).toEqual([true, false]);
  });
});

const function_ = { type: "function", name: "f" };

test.each([
  [CHAT, { messages: [{ role: "user", name: "Ann", content: "Hi" }] }, "user\nAnn: Hi"],
  [CHAT, { verbosity: "low" }, "Keep your answers short."],
  [RESPONSES, { text: { verbosity: "high" } }, "Answer in full detail."],
  [
    RESPONSES,
    { input: [...question, { type: "configuration_update", text: { verbosity: "low" } }] },
    "short.",
  ],
  [RESPONSES, { input: [...question, { type: "current_time_reminder", current_time: "noon" }] }, "now noon"],
  [
    RESPONSES,
    { tools: [{ type: "namespace", name: "n", description: "For mail.", tools: [function_] }] },
    "For mail.",
  ],
  [
    MESSAGES,
    { tools: [{ name: "f", input_schema: {}, input_examples: [{ n: 1 }] }] },
    'arguments: {\\"n\\":1}',
  ],
  [
    MESSAGES,
    { messages: [{ role: "assistant", content: [{ type: "compaction", content: "So far" }] }, ...question] },
    "So far",
  ],
])("on /v1/%s, %j reaches the prompt", async (api, fields, text) => {
  expect(await send(api, fields)).toMatchObject({ status: 200, prompt: expect.stringContaining(text) });
});

test.each([
  [CHAT, { add_generation_prompt: false }, "add_generation_prompt"],
  [CHAT, { system: "Be brief." }, "system"],
  [CHAT, { chat_template_kwargs: { add_vision_id: true } }, "add_vision_id"],
  [CHAT, { repeat_last_n: 64, frequency_penalty: 1 }, "frequency penalty"],
  [PLAIN, { tools: [function_] }, "tools"],
  [CHAT, { echo: true }, "echo"],
  [CHAT, { logit_bias: { a: 1 } }, "logit_bias"],
  [RESPONSES, { input: [...question, { type: "additional_tools", tools: [{ type: "mcp" }] }] }, "mcp"],
  [RESPONSES, { tools: [{ type: "namespace", name: "n", tools: [{ type: "shell" }] }] }, "shell"],
  [CHAT, { tools: [{ type: "namespace", tools: [function_] }] }, "namespace"],
  [RESPONSES, { n: 2 }, "n is"],
  [RESPONSES, { reasoning: { mode: "pro" } }, "reasoning.mode"],
  [RESPONSES, { tools: [function_, { type: "web_search" }] }, "web_search"],
  [CHAT, { tools: [{ function: function_ }, { type: "code_interpreter" }] }, "code_interpreter"],
  [MESSAGES, { tools: [{ name: "f", input_schema: {} }, { type: "bash_20250124" }] }, "bash_20250124"],
  [MESSAGES, { context_management: { edits: [{ type: "clear_all" }] } }, "context_management.edits"],
  [RESPONSES, { input: [...question, { type: "compaction_trigger" }] }, "compaction_trigger"],
  [MESSAGES, { logprobs: true }, "logprobs"],
  [MESSAGES, { tools: [{ type: "web_search_20250305", name: "web_search" }] }, "web_search_20250305"],
])("on /v1/%s, %j is refused by name", async (api, fields, name) => {
  expect(await send(api, fields)).toMatchObject({ status: 400, text: expect.stringContaining(name) });
});

describe("an image that cannot be read", () => {
  const png = Buffer.from(encode({ width: 64, height: 64, data: new Uint8Array(64 * 64 * 4) }));
  const url = (bytes) => `data:image/png;base64,${bytes.toString("base64")}`;
  const bodies = (role, ...urls) => {
    const blocks = urls.map((each) => ({ type: "image", source: { type: "url", url: each } }));
    const parts = urls.map((image_url) => ({ type: "input_image", image_url }));
    const fromTool = role === "tool";
    return {
      [CHAT]: { messages: [{ role, content: urls.map((image_url) => ({ type: "image_url", image_url })) }] },
      [RESPONSES]: {
        input: [fromTool ? { type: "function_call_output", output: parts } : { role, content: parts }],
      },
      [MESSAGES]: {
        messages: [{ role: "user", content: fromTool ? [{ type: "tool_result", content: blocks }] : blocks }],
      },
    };
  };

  test.each([
    ["a TIFF", url(Buffer.from("II*\0 and so on"))],
    ["a cut-off PNG", url(png.subarray(0, 60))],
    ["no base64", "data:image/png;base64,@"],
    ["an address", "file:///a.png"],
  ])("is a note in a tool's result, and refused from a user: %s", async (_, bad) => {
    for (const [api, body] of Object.entries(bodies("tool", bad, url(png)))) {
      const { status, prompt, job } = await send(api, body);
      expect([status, job.images.length]).toEqual([200, 1]);
      expect(prompt).toMatch(/\[Left out: .*\]<\|vision_start\|>/);
    }
    for (const [api, body] of Object.entries(bodies("user", bad)))
      expect((await send(api, body)).status).toBe(400);
  });

  test("so is a GIF, and any image for a model that reads none", async () => {
    const gif = "data:image/gif;base64,R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7";
    for (const [api, body] of Object.entries(bodies("tool", gif)))
      expect((await send(api, body)).status).toBe(200);
    await using blind = serving("Yes.");
    expect(
      (await blind.post(`/v1/${CHAT}`, { ...bodies("tool", url(png))[CHAT], think: false })).status,
    ).toBe(200);
    expect(blind.runner.prompts[0]).toContain(
      "[Left out: an image. This model was loaded without a vision tower",
    );
  });
});

/** They concern billing, storage, caching and speed. */
const NO_EFFECT = `access_programs background_options betas billing_policy cache_control diagnostics
  fallback_credit_token fallbacks image inference_geo max_tool_calls metadata prediction prompt_cache_key
  prompt_cache_options prompt_cache_retention safety_identifier server_timeout_minutes service_tier speed
  storage_routing store stream_options user user_profile_id workspace_id`.split(/\s+/);

test.each([
  ["openai/resources/chat/completions/completions", "ChatCompletionCreateParamsBase", ChatBody],
  ["openai/resources/completions", "CompletionCreateParamsBase", CompletionsBody],
  ["openai/resources/responses/responses", "ResponseCreateParamsBase", ResponsesBody],
  ["@anthropic-ai/sdk/resources/beta/messages/messages", "MessageCreateParamsBase", MessagesBody],
])("every field in %s is read, refused or without effect", (file, type, schema) => {
  const declarations = readFileSync(`${import.meta.dir}/../../node_modules/${file}.d.ts`, "utf8");
  const [members] = new RegExp(`^export interface ${type} \\{.*?^\\}`, "ms").exec(declarations);
  const names = members.match(/(?<=^ {4})\w+(?=\??:)/gm);
  expect(names.length).toBeGreaterThan(15);
  expect(
    names.filter((name) => !(name in schema.shape || foreignField(name, "set") || NO_EFFECT.includes(name))),
  ).toEqual([]);
});
