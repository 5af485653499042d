import { expect, test } from "bun:test";
import { chatCompletions } from "../../src/server/apis/chat-request.ts";
import { completions } from "../../src/server/apis/completions-request.ts";
import { messages } from "../../src/server/apis/messages-request.ts";
import { responses } from "../../src/server/apis/responses-request.ts";
import { DEFAULT_LIMITS as limits } from "../../src/server/limits.ts";
import { serving, until } from "./harness.ts";

test.each([
  ["messages", 1, chatCompletions],
  ["messages", {}, messages],
  ["input", {}, responses],
  ["prompt", -1, completions],
  ["prompt", 1e300, completions],
])("in a long list of %s, nothing is read after the first %j", (key, fault, api) => {
  const list = new Array(1000).fill(fault);
  let read = false;
  Object.defineProperty(list, 999, { get: () => (read = true) });
  expect(() => api({ [key]: list }, { model: "m", limits })).toThrow(`${key}[0]`);
  expect(read).toBe(false);
});

test("the tokens of a reply whose client left are counted", async () => {
  await using server = serving("word ".repeat(20000), { model: { stepMs: 1 } });
  const body = { prompt: [1, 2, 3], max_tokens: null, stream: true, timings_per_token: true };
  let seen = 0;
  for await (const chunk of (await server.post("/v1/completions", body)).body) {
    seen = Number(/"predicted_n":(\d+)/.exec(Buffer.from(chunk).toString())?.[1] ?? 0);
    if (seen >= 5) break;
  }
  await until(() => server.log.length > 0);
  expect(server.log[0]).toMatch(/ 499 .* 3 in /);
  const metrics = await (await fetch(`${server.url}/metrics`)).text();
  expect(metrics).toContain("mlxfast_prompt_tokens_total 3\n");
  expect(Number(/^mlxfast_generated_tokens_total (\d+)/m.exec(metrics)[1])).toBeWithin(seen, 20000);
});
