// Damaged requests, from the bytes on the wire to the reply.

import { expect, test } from "bun:test";
import * as fc from "fast-check";
import { Reply } from "../../src/track/worker/wire.ts";
import { serving } from "../server/harness.ts";
import { damagedBytes, damagedJson } from "../support/damage.ts";
import { CONTEXT, connect, openEngine, VOCAB } from "../worker/support.ts";

const text = { type: "text", text: "a" };
const schema = {
  type: "object",
  properties: {
    a: { type: "string", pattern: "^[a-z]+$", maxLength: 4 },
    b: { type: "array", items: { $ref: "#/$defs/n" }, minItems: 1 },
    c: { anyOf: [{ enum: ["x", 1] }, { type: "null" }] },
  },
  required: ["a"],
  $defs: { n: { type: "integer", minimum: 0, maximum: 9 } },
};
const known = [text, [text], schema, { $ref: "#" }, "assistant", "tool", "required", "array"];
const common = { temperature: 0, top_k: 1, seed: 1, stream: true, stop: ["z"] };

const BODIES = {
  "/v1/completions": { ...common, prompt: [[1, 2]], n: 1, logprobs: 1, max_tokens: 4 },
  "/v1/chat/completions": {
    ...common,
    messages: [
      { role: "user", content: [text] },
      {
        role: "assistant",
        content: "b",
        tool_calls: [{ id: "1", function: { name: "f", arguments: '{"a":1}' } }],
      },
      { role: "tool", tool_call_id: "1", content: "c" },
    ],
    tools: [{ type: "function", function: { name: "f", parameters: schema } }],
    tool_choice: "auto",
    max_tokens: 8,
  },
  "/v1/responses": {
    ...common,
    input: [
      { role: "user", content: [text] },
      { type: "reasoning", summary: [text] },
      { type: "function_call", call_id: "1", name: "f", arguments: "{}" },
      { type: "function_call_output", call_id: "1", output: "c" },
    ],
    tools: [{ type: "namespace", name: "n", tools: [{ type: "custom", name: "f" }] }],
    tool_choice: "required",
    max_output_tokens: 8,
  },
  "/v1/messages": {
    system: [text],
    messages: [{ role: "user", content: [{ type: "tool_result", tool_use_id: "1", content: [text] }, text] }],
    output_config: { format: { type: "json_schema", schema } },
    max_tokens: 4,
  },
};

const damaged = (sample) =>
  fc.oneof(
    { arbitrary: damagedJson(sample, { known }), weight: 5 },
    { arbitrary: damagedBytes(Buffer.from(JSON.stringify(sample))), weight: 1 },
  );

test.each(Object.keys(BODIES))(
  "a damaged body for %s gets a reply or a 400",
  async (path) => {
    await using server = serving('{"a": "b"}', { model: { context: 4096 } });
    const statuses = new Set();
    const property = fc.asyncProperty(damaged(BODIES[path]), async (body) => {
      const response = await server.post(path, body);
      const reply = await response.text();
      statuses.add(response.status);
      if (response.status !== 200) expect(JSON.parse(reply).error.type, reply).toBe("invalid_request_error");
      expect(server.log.pop()).toMatch(/^\S+ [24]00\b/);
    });
    await fc.assert(property, { seed: 1, numRuns: path === "/v1/messages" ? 30 : 80 });
    expect(statuses).toEqual(new Set([200, 400]));
  },
  600_000,
);

const engine = openEngine();
const OPENERS = {
  step: { id: 1, kind: "decode_begin", seed_tokens: [1, 2] },
  run: { id: 2, kind: "free_decode_begin", seed_tokens: [5], spec: { mode: "serial" } },
};
const LINES = [
  ...Object.values(OPENERS),
  { id: 3, kind: "prefill", prompt_tokens: [3] },
  { id: 4, kind: "decode_step", token: 3 },
  { id: 5, kind: "correctness_begin", prompt_tokens: [4] },
  { id: 6, kind: "correctness_step", token: 4 },
  { id: 7, kind: "correctness", prompt_tokens: [4], steps: 1 },
  { id: 8, kind: "free_decode_run", count: 1 },
  { id: 9, kind: "phase_diagnostics" },
  { id: 10, kind: "cohort_reference_replay", replay_seeds_by_stream: [[1]], logit_top_k: 2 },
];
const SPECS = [{ mode: "mtp", mtp: { depth: 2 } }, { mode: "dflash" }, { mode: "serial", mtp: {} }];

/** A request in which one number or the spec is another, so that it gets past the schema to the engine. */
const altered = (line) =>
  fc
    .tuple(
      fc.constantFrom(0, 2, -1, CONTEXT + 1, VOCAB - 1, VOCAB, 2 ** 31),
      fc.constantFrom(...SPECS),
      fc.nat(3),
    )
    .map(([number, spec, where]) => {
      const text = JSON.stringify(where === 0 ? { ...line, spec } : line);
      return text.replace(where === 1 ? /\d+/ : /\d+(?=\D*$)/, number);
    });

test("a damaged wire line gets one well-formed reply, and spoils no later request", () => {
  using worker = connect(engine);
  const ask = () => worker.ask("prefill", { prompt_tokens: [7, 8] }).token;
  const token = ask();
  const outcomes = { served: 0, refusedAsALine: 0, refusedLater: 0 };
  const lines = LINES.map((line) => fc.tuple(fc.constant(line.kind), fc.oneof(damaged(line), altered(line))));
  const property = fc.property(fc.oneof(...lines), ([kind, line]) => {
    const opener = OPENERS[kind.split("_").at(-1)];
    if (opener) worker.send(JSON.stringify(opener));
    const { ok, error } = Reply.parse(worker.send(String(line)));
    outcomes[ok ? "served" : error.startsWith("The line") ? "refusedAsALine" : "refusedLater"]++;
    if (!ok) expect(error).not.toMatch(/is not (a function|an object|iterable)/);
  });
  fc.assert(property, { seed: 1, numRuns: 100 });
  expect(Math.min(...Object.values(outcomes))).toBeGreaterThan(10);
  expect(ask()).toBe(token);
}, 600_000);
