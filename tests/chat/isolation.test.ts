// Work on a prompt is shared only within one salt, and stops when its client leaves.

import { expect, spyOn, test } from "bun:test";
import { encode } from "fast-png";
import { ImageCache } from "../../src/chat/images/read.ts";
import { ChatTemplate } from "../../src/chat/prompt/template.ts";
import { scriptedModel } from "../support/scripted.ts";
import { prompter, tokenizer, user } from "./support.ts";

test("a turn is rendered again for each salt", async () => {
  const subject = prompter();
  using rendering = spyOn(ChatTemplate.prototype, "turn");
  const rendered = [];
  for (const cacheSalt of ["a", "b", undefined, "a", undefined]) {
    rendering.mockClear();
    await subject.count({ messages: [user("A secret")], cacheSalt });
    rendered.push(rendering.mock.calls.length > 0);
  }
  expect(rendered).toEqual([true, true, true, false, false]);
});

test("a text is tokenized again for each salt", () => {
  const [first, other, again] = ["a", "b", "a"].map(
    (salt) => [...tokenizer.encodePlain("A secret", salt)][0].tokens,
  );
  expect(other).toEqual(first);
  expect(other).not.toBe(first);
  expect(again).toBe(first);
});

test("no image is decoded after the client has left", async () => {
  const model = scriptedModel("Fine.", { vision: true });
  const content = [0, 1, 2, 3].map((shade) => ({
    type: "image",
    data: encode({ width: 1, height: 1, data: new Uint8Array(4).fill(shade) }),
  }));
  const stop = new AbortController();
  using reading = spyOn(ImageCache.prototype, "read");
  const reply = model.reply({ messages: [user(content)] }, stop.signal);
  while (reading.mock.calls.length === 0) await new Promise(setImmediate);
  stop.abort();
  const begun = reading.mock.calls.length;
  expect(await Array.fromAsync((await reply).events)).toEqual([]);
  expect([reading.mock.calls.length, model.runner.prompts]).toEqual([begun, []]);
});
