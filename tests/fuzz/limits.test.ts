// The limits of docs/limits.md that no part's own tests reach, each passed by one.

import { expect, test } from "bun:test";
import { readFileSync, truncateSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { z } from "zod";
import { unicodePattern } from "../../src/chat/grammar/dialects.ts";
import { checkRequest } from "../../src/chat/request.ts";
import { checkOptions } from "../../src/llm/options.ts";
import { readJsonFile } from "../../src/util/json-file.ts";
import { openCheckpoint } from "../../src/weights/checkpoint.ts";
import { openDrafter } from "../../src/weights/drafters/open.ts";
import { ASK, tool, user } from "../chat/support.ts";
import { serving } from "../server/harness.ts";
import { temporaryDirectory } from "../support/checkpoints.ts";
import { writeSyntheticCheckpoint } from "../support/file-jobs.ts";
import { blankModel, writeGguf } from "../weights/gguf-support.ts";
import { editJson, expectRefusal, SMALL } from "../weights/support.ts";

const asking = (more) => checkRequest({ ...ASK, ...more });

test.each([
  ["messages", 20_000, (n) => asking({ messages: Array(n).fill(user("")) })],
  ["tools", 2048, (n) => asking({ tools: Array(n).fill(tool("f")) })],
  ["characters in a tool's name", 256, (n) => asking({ tools: [tool("f".repeat(n))] })],
  ["stop strings", 64, (n) => asking({ stop: Array(n).fill("a") })],
  ["characters in a stop string", 1024, (n) => asking({ stop: ["a".repeat(n)] })],
  ["characters in a pattern", 8192, (n) => unicodePattern("a".repeat(n))],
  ["slots", 256, (slots) => checkOptions({ slots })],
  ["waiting requests", 65_536, (queue) => checkOptions({ queue })],
  [
    "characters in a GGUF key",
    256,
    (n) => openCheckpoint(writeGguf(blankModel({ keys: { ["k".repeat(n)]: 1 } })))[Symbol.dispose](),
  ],
])("%s: %i are taken, and one more is refused with that figure", (_, limit, use) => {
  use(limit);
  expect(() => use(limit + 1)).toThrow(String(limit));
});

test("a model's name has at most 1,024 characters", async () => {
  await using server = serving("Hi");
  const post = (n) => server.post("/v1/completions", { model: "m".repeat(n), prompt: "a", max_tokens: 1 });
  expect((await post(1024)).status).toBe(200);
  const refusal = await post(1025);
  expect([refusal.status, await refusal.text()]).toEqual([400, expect.stringContaining("1024")]);
});

test("a JSON file of over 256 MB is refused unread", () => {
  const path = join(temporaryDirectory(), "large.json");
  writeFileSync(path, "{}");
  truncateSync(path, 256e6 + 1);
  expectRefusal(() => readJsonFile(path, z.unknown(), "bad_checkpoint"), "bad_checkpoint", "limit of 256");
});

const checkpoint = join(temporaryDirectory(), "pack");
writeSyntheticCheckpoint({ size: SMALL, seed: 1, output: checkpoint, vision: true, drafters: true });

test.each([
  ["config.json", "text_config/num_hidden_layers", 1025, "1024"],
  ["config.json", "text_config/max_position_embeddings", 2 ** 24 + 1, "16777216"],
  ["config.json", "text_config/intermediate_size", 2 ** 21, "2147483647"],
  ["config.json", "vision_config/depth", 257, "256"],
  ["drafters/dflash/config.json", "num_hidden_layers", 65, "64"],
])("in %s, %s of %i is refused with its limit", (name, key, value, limit) => {
  const path = join(checkpoint, name);
  using restoring = new DisposableStack();
  restoring.adopt(readFileSync(path), (original) => writeFileSync(path, original));
  editJson(path, key, value);
  expect(() => {
    using opened = openCheckpoint(checkpoint);
    opened.vision();
    openDrafter(join(checkpoint, "drafters/dflash"), SMALL)[Symbol.dispose]();
  }).toThrow(new RegExp(`\\b${limit}\\b`));
});
