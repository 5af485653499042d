import { expect, test } from "bun:test";
import { EngineError } from "../../src/util/errors.ts";
import { scriptedModel } from "../support/scripted.ts";
import { ASK, eventsOf, joined, user } from "./support.ts";

const LONG = "1".repeat(2000);
const PLAIN = { ...ASK, effort: "none" };

async function idle(model) {
  while (model.status().running + model.status().queued > 0) await Bun.sleep(1);
}

test("replies that run together stay apart, and report their usage", async () => {
  const model = scriptedModel((prompt) => `12</think>${/#\d/.exec(prompt)[0]}`, { slots: 3 });
  const requests = Array.from({ length: 8 }, (_, i) => ({ messages: [user(`#${i}`)] }));
  const replies = await Promise.all(requests.map((request) => eventsOf(model, request)));
  expect(replies.map((events) => joined(events).text)).toEqual(
    requests.map(({ messages }) => messages[0].content),
  );
  const prompt = await model.countTokens(requests[0]);
  expect(replies[0].at(-1).usage).toMatchObject({ prompt, generated: 6, reasoning: 2 });
});

test("a reply that is not read is held as one text", async () => {
  const model = scriptedModel(LONG);
  const reply = await model.reply(PLAIN);
  await idle(model);
  expect(reply.generated).toBe(2001);
  const batches = await Array.fromAsync(reply.events);
  expect(batches.map((events) => events.map(({ type }) => type))).toEqual([["start", "text", "finish"]]);
  expect(batches[0][1].text).toBe(LONG);
});

test("leaving the loop cancels the job", async () => {
  const model = scriptedModel(LONG);
  for await (const _ of (await model.reply(PLAIN)).events) break;
  expect(model.runner.outcomes).toEqual(["cancelled"]);
});

test("a signal cancels a job that is running, queued or not yet started", async () => {
  const model = scriptedModel(LONG, { slots: 1, prefillMs: 60_000 });
  const stop = new AbortController();
  const replies = [await model.reply(PLAIN, stop.signal), await model.reply(PLAIN, stop.signal)];
  const reading = replies.map(({ events }) => Array.fromAsync(events));
  await Bun.sleep(1);
  stop.abort();
  reading.push(Array.fromAsync((await model.reply(PLAIN, stop.signal)).events));
  expect((await Promise.all(reading)).flat(2).filter(({ type }) => type !== "start")).toEqual([]);
  expect(model.runner.outcomes).toEqual(["cancelled", "cancelled"]);
});

test("a full queue refuses, and closing the model fails what is open", async () => {
  const model = scriptedModel(LONG, { slots: 1, queue: 0, prefillMs: 60_000 });
  const { events } = await model.reply(PLAIN);
  await expect(model.reply(PLAIN)).rejects.toMatchObject({ code: "busy" });
  await model[Symbol.asyncDispose]();
  await expect(Array.fromAsync(events)).rejects.toThrow(/closed in mid-reply/);
  await expect(model.reply(PLAIN)).rejects.toThrow(/model is closed/);
  expect(model.runner.outcomes).toEqual(["cancelled"]);
});

test("one job's failure is its own", async () => {
  const model = scriptedModel((prompt) => {
    if (prompt.includes("#bad")) throw new EngineError("out_of_memory", "No room.");
    return "</think>Fine.";
  });
  const [bad, good] = await Promise.allSettled([
    eventsOf(model, { messages: [user("#bad")] }),
    eventsOf(model),
  ]);
  expect(bad.reason).toMatchObject({ code: "out_of_memory", message: "No room." });
  expect(joined(good.value).text).toBe("Fine.");
});

test("a step that throws fails the open replies, and later ones are served", async () => {
  const model = scriptedModel("</think>Fine.");
  model.runner.step = () => {
    delete model.runner.step;
    throw new EngineError("device_failure", "Lost.");
  };
  await expect(eventsOf(model)).rejects.toMatchObject({ code: "device_failure" });
  expect(joined(await eventsOf(model)).text).toBe("Fine.");
});
