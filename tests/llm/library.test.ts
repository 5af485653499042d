// The package is imported by its name, as a consumer imports it.

import { afterAll, expect, test } from "bun:test";
import { cpSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { encode } from "fast-png";
import * as library from "mlxfast";
import { buildLibraries } from "../../tools/native/build.ts";
import { temporaryDirectory, tinyDrafterDirectory } from "../support/checkpoints.ts";
import { tinyVisionCheckpoint } from "../support/vision.ts";

// The package builds its kernels only once, and in a checkout they change.
await buildLibraries({ only: ["cpu"] });

const { EngineError, loadModel, PromptTooLong } = library;

const said = [];
const OPTIONS = {
  model: tinyVisionCheckpoint(),
  backend: "cpu",
  threads: 1,
  log: (line) => said.push(line),
};
const model = await loadModel({
  ...OPTIONS,
  drafter: tinyDrafterDirectory("mtp"),
  context: 512,
  slots: 2,
  queue: 0,
});
afterAll(() => model[Symbol.asyncDispose]());

const ask = (content, more) => ({
  messages: [{ role: "user", content }],
  maxTokens: 6,
  effort: "none",
  ignoreEnd: true,
  sampling: { temperature: 0 },
  ...more,
});

test("the library exports three values, and says what it picked", () => {
  expect(Object.keys(library).sort()).toEqual(["EngineError", "PromptTooLong", "loadModel"]);
  expect(model.info).toMatchObject({
    backend: "cpu",
    precision: "fast",
    kvBits: 16,
    weights: "2bit",
    drafter: "mtp",
    context: 512,
    vision: true,
  });
  expect(said.join("\n")).toMatch(
    /on cpu.*fast precision\nDrafter mtp, context 512, slots 2, prefix cache \d/,
  );
});

test("a stream joins to the whole answer, which can be sent back", async () => {
  const request = ask("Hello there");
  const [answer, events] = await Promise.all([
    model.generate(request),
    Array.fromAsync(model.stream(request)),
  ]);
  expect(answer).toMatchObject({
    finish: "length",
    usage: { generated: 6, prompt: await model.countTokens(request) },
  });
  expect(answer.content).not.toBe("");
  expect(events.map((event) => event.text ?? "").join("")).toBe(answer.content);
  const next = await model.generate({
    ...request,
    messages: [...request.messages, answer, { role: "user", content: "More" }],
  });
  expect(next.usage.cached).toBeGreaterThan(0);
});

test("errors keep their class and code, from either thread", async () => {
  const tooLong = await model.generate({ prompt: new Array(600).fill(5) }).catch((error) => error);
  expect(tooLong).toBeInstanceOf(PromptTooLong);
  expect(tooLong).toMatchObject({ code: "context_too_large", tokens: 600, context: 512 });

  const stop = new AbortController();
  const three = [1, 2, 3].map(() =>
    model.generate(ask("Hi", { maxTokens: 400 }), stop).catch((error) => error),
  );
  const busy = await Promise.race(three);
  expect(busy).toBeInstanceOf(EngineError);
  expect(busy.code).toBe("busy");
  stop.abort(new Error("Enough"));
  expect((await Promise.all(three)).filter((error) => error === stop.signal.reason)).toHaveLength(2);
});

test("leaving a stream frees its slot", async () => {
  for (let i = 0; i < 3; i++) for await (const _ of model.stream(ask("Hi", { maxTokens: 400 }))) break;
  expect((await model.generate(ask("Hi"))).usage.generated).toBe(6);
});

test("an image is read, and changes the answer", async () => {
  const answers = [];
  for (const shade of [0, 255]) {
    const data = encode({ width: 8, height: 8, channels: 3, data: new Uint8Array(192).fill(shade) });
    answers.push(await model.generate(ask([{ type: "image", data }])));
  }
  expect(answers[0].usage.prompt).toBeGreaterThan(64);
  expect(answers[0].content).not.toBe(answers[1].content);
});

test.each([
  [{ contxt: 5 }, "bad_argument", "contxt"],
  [{ slots: 0 }, "bad_argument", "options.slots"],
  [
    { memoryBytes: 1e6 },
    "out_of_memory",
    "1.0 MB free under the limit. To make it fit, raise the memory limit.",
  ],
  [{ memoryBytes: 4e8, context: 262144 }, "context_too_large", "pass `context: "],
  [{ backend: process.platform === "darwin" ? "cuda" : "metal" }, "backend_unavailable", "library"],
])("loading with %j is refused", async (options, code, reason) => {
  const error = await loadModel({ ...OPTIONS, ...options }).catch((caught) => caught);
  expect(error).toBeInstanceOf(EngineError);
  expect(error).toMatchObject({ code, message: expect.stringContaining(reason) });
});

test("tokenize gives the ids of a prompt, and detokenize the text again", async () => {
  const text = "Où?<|im_end|> 😀";
  const tokens = await model.tokenize(text);
  expect(await model.detokenize(tokens)).toBe(text);
  const settings = { maxTokens: 3, ignoreEnd: true, sampling: { temperature: 0 } };
  const fromText = await model.generate({ ...settings, prompt: text });
  expect(await model.generate({ ...settings, prompt: tokens })).toMatchObject({
    content: fromText.content,
    usage: { prompt: fromText.usage.prompt },
  });
  await expect(model.detokenize([1024])).rejects.toThrow("tokens.0");
  await expect(model.tokenize(7)).rejects.toMatchObject({ code: "bad_argument" });
});

test("generate returns the logprobs that a stream has, and such an answer can be sent back", async () => {
  const request = ask("Hello", { logprobs: 2 });
  const answer = await model.generate(request);
  const events = await Array.fromAsync(model.stream(request));
  expect(answer.logprobs).toEqual(events.flatMap(({ logprobs = [] }) => logprobs));
  expect(answer.logprobs.map(({ top }) => top.length)).toEqual(Array(6).fill(2));
  const next = await model.generate({
    ...ask(""),
    messages: [...request.messages, answer, ...request.messages],
  });
  expect(next).not.toHaveProperty("logprobs");
});

test("close frees the model, and may be called again", async () => {
  const other = await loadModel({ ...OPTIONS, context: 64, textOnly: true });
  await Promise.all([other.close(), other.close()]);
  await expect(other.generate(ask("Hi"))).rejects.toMatchObject({ code: "worker_failure" });
});

test("disposing fails the running reply and any later one, and can be repeated", async () => {
  const events = model.stream(ask("Hi", { maxTokens: 400 }))[Symbol.asyncIterator]();
  await events.next();
  await model[Symbol.asyncDispose]();
  await expect(Array.fromAsync(events)).rejects.toThrow("closed in mid-reply");
  await expect(model.generate(ask("Hi"))).rejects.toThrow("The model is closed");
});

test("an image fails if the model's file was overwritten since it loaded, and text goes on", async () => {
  const copy = join(temporaryDirectory(), "model");
  cpSync(OPTIONS.model, copy, { recursive: true });
  await using other = await loadModel({ ...OPTIONS, model: copy, context: 512, slots: 1 });
  const file = join(
    copy,
    readdirSync(copy).find((name) => name.endsWith(".safetensors")),
  );
  const { content } = await other.generate(ask("Hi"));
  writeFileSync(file, readFileSync(file).reverse());
  const image = { type: "image", data: encode({ width: 1, height: 1, data: new Uint8Array(4) }) };
  await expect(other.generate(ask([image]))).rejects.toThrow("was changed while it was in use");
  expect((await other.generate(ask("Hi"))).content).toBe(content);
});
