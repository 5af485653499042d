// What the server really sends, held to the official packages' types by the TypeScript compiler.

import { expect, test } from "bun:test";
import { symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../../tools/native/target.ts";
import { callText, framesOf, serving } from "../server/harness.ts";
import { temporaryDirectory } from "../support/packs.ts";
import { systemSuite } from "../support/system.ts";

const PRELUDE = `import type Anthropic from "@anthropic-ai/sdk";
import type OpenAI from "openai";
type Json = string | number | boolean | null | Json[] | { [key: string]: Json };
/** Keeps a value's literal types, and lets it have further keys, as clients do. */
declare function sent<const V extends Json>(value: V): V;
type Choice = OpenAI.ChatCompletionChunk.Choice;
type ChatChunk = Omit<OpenAI.ChatCompletionChunk, "choices"> & {
  choices: (Omit<Choice, "delta"> & { delta: Choice["delta"] & { reasoning_content?: string } })[];
};
/** OpenAI sends null until the last chunk, though its type does not say so. */
type CompletionChunk = Omit<OpenAI.Completion, "choices"> & {
  choices: (Omit<OpenAI.CompletionChoice, "finish_reason"> & { finish_reason: "stop" | "length" | null })[];
};`;

const messages = [{ role: "user", content: "Hi" }];
const parameters = { type: "object" };
const tools = [
  { type: "function", name: "f", parameters, strict: false },
  { type: "custom", name: "g" },
];

/** For each path: the types of a whole reply and of an event, a body, and further fields to try with it. */
const APIS = {
  "/v1/chat/completions": [
    ["OpenAI.ChatCompletion", "ChatChunk"],
    { messages, stream_options: { include_usage: true } },
    [{ logprobs: true, top_logprobs: 1, n: 2 }, { max_tokens: 3 }, { tools: [{ function: { name: "f" } }] }],
  ],
  "/v1/completions": [["OpenAI.Completion", "CompletionChunk"], { prompt: "Hi" }, [{}, { logprobs: 1 }]],
  "/v1/responses": [
    ["Omit<OpenAI.Responses.Response, 'output_text'>", "ResponseEvent"],
    { input: "Hi" },
    [
      { tools, reasoning: { summary: "auto" }, include: ["reasoning.encrypted_content"] },
      { top_logprobs: 1 },
      { max_output_tokens: 3 },
    ],
  ],
  "/v1/messages": [
    ["Anthropic.Message", "Anthropic.RawMessageStreamEvent"],
    { messages, max_tokens: 999, thinking: { type: "adaptive" } },
    [{ tools: [{ name: "f", input_schema: parameters }] }, { stop_sequences: ["s"] }, { max_tokens: 3 }],
  ],
};

/** The package adds `output_text` itself. */
const RESPONSE_EVENT = `type OnWire<E> = E extends { response: infer R } ? Omit<E, "response"> & { response: Omit<R, "output_text"> } : E;
type ResponseEvent = OnWire<OpenAI.Responses.ResponseStreamEvent>;`;

function compile(samples) {
  const folder = temporaryDirectory();
  const lines = samples.map(
    ([type, value]) => `{ const value = sent(${JSON.stringify(value)}); value satisfies ${type}; }`,
  );
  writeFileSync(join(folder, "samples.ts"), [PRELUDE, RESPONSE_EVENT, ...lines].join("\n"));
  symlinkSync(join(ROOT, "node_modules"), join(folder, "node_modules"));
  const flags = ["--noEmit", "--strict", "--skipLibCheck", "--module", "preserve", "--target", "esnext"];
  const tsc = join(ROOT, "node_modules/.bin/tsc");
  const { exitCode, stdout } = Bun.spawnSync([process.execPath, tsc, ...flags, "samples.ts"], {
    cwd: folder,
  });
  return { exitCode, faults: stdout.toString() };
}

systemSuite("the wire", () => {
  test("every reply and event has the type that the official package gives it", async () => {
    await using server = serving(
      `Hm.\n</think>\n\nYes.\n\n${callText("f", { a: 1 })}\n${callText("g", { input: "b" })}`,
    );
    const samples = [];
    for (const [path, [[whole, event], body, variants]] of Object.entries(APIS)) {
      for (const fields of variants) {
        samples.push([whole, await (await server.post(path, { ...body, ...fields })).json()]);
        const stream = await (await server.post(path, { ...body, ...fields, stream: true })).text();
        for (const frame of framesOf(stream)) samples.push([event, frame]);
      }
    }
    const posted = async (path, body) => (await server.post(path, body)).json();
    const [model] = (await (await fetch(`${server.url}/v1/models`)).json()).data;
    samples.push(
      ["OpenAI.Model & Anthropic.ModelInfo", model],
      ["Anthropic.MessageTokensCount", await posted("/v1/messages/count_tokens", { messages })],
      [
        "OpenAI.Responses.InputTokenCountResponse",
        await posted("/v1/responses/input_tokens", { input: "Hi" }),
      ],
      ["Anthropic.ErrorResponse", await posted("/v1/messages", {})],
      ["{ error: OpenAI.ErrorObject }", await posted("/v1/responses", {})],
    );
    expect(compile(samples)).toEqual({ exitCode: 0, faults: "" });
  });

  test("a missing field is noticed", () => {
    expect(compile([["Anthropic.MessageTokensCount", {}]]).faults).toContain("input_tokens");
  });
});
