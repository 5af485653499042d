import { expect } from "bun:test";
import { CallReader } from "../../src/chat/output/call-reader.ts";
import { parameterTypes } from "../../src/chat/output/tool-schema.ts";
import { Prompter } from "../../src/chat/prompt/prompter.ts";
import { openTokenizer } from "../../src/chat/prompt/tokenizer.ts";
import { DELIVERIES, scriptedModel, textFolder, VOCABULARY } from "../support/scripted.ts";

export const tokenizer = openTokenizer(textFolder());
export const user = (content) => ({ role: "user", content });
export const assistant = (content, more = {}) => ({ role: "assistant", content, ...more });
export const system = (content) => ({ role: "system", content });
export const ASK = { messages: [user("Hi")] };
export const tool = (name, properties = {}, more = {}) => ({
  name,
  parameters: { type: "object", properties, ...more },
});

export function prompter(options = {}, realTemplate = true) {
  return new Prompter(textFolder(realTemplate), { ...VOCABULARY, context: 65536, vision: false, ...options });
}

/** A call as the model writes it. */
export function markup(name, values = {}) {
  const parameters = Object.entries(values).map(
    ([key, text]) => `<parameter=${key}>\n${text}\n</parameter>\n`,
  );
  return `<tool_call>\n<function=${name}>\n${parameters.join("")}</function>\n</tool_call>`;
}

export function jsonCall(name, values = {}) {
  return `<tool_call>\n{"name": ${JSON.stringify(name)}, "arguments": ${JSON.stringify(values)}}\n</tool_call>`;
}

/** Feeds a reader the pieces that `cut` splits a text into, or given ones. A call is its name, JSON and value. */
export function read(
  script,
  declared,
  { cut = /(<\/?tool_call>|.)/su, ended = true, callTokens = true } = {},
) {
  const seen = { text: "", calls: [] };
  const tools = new Map(declared.map(({ name, parameters }) => [name, parameterTypes(parameters)]));
  const reader = new CallReader(
    { tools, callTokens },
    {
      text(text) {
        seen.text += text;
      },
      call: (name) => seen.calls.push([name, ""]),
      arguments(json) {
        seen.calls.at(-1)[1] += json;
      },
      callEnd: () => seen.calls.at(-1).push(JSON.parse(seen.calls.at(-1)[1])),
    },
  );
  for (const piece of Array.isArray(script) ? script : script.split(cut)) reader.push(piece);
  const whole = reader.finish(ended);
  if (ended) reader.confirmPending();
  else reader.rejectPending();
  return { ...seen, whole };
}

/** Joins a reply's events, and checks that they keep to the order that `ReplyEvent` promises. */
export function joined(events) {
  const order = events.map(({ type }) => `${type} `).join("");
  expect(order).toMatch(
    /^start (thinking )*(text |call (arguments )+callEnd )*(call (arguments )*)?finish $/,
  );
  const reply = { thinking: "", text: "", calls: [] };
  for (const event of events) {
    const piece = event.text ?? event.json;
    if (piece !== undefined && (piece === "" || !piece.isWellFormed()))
      throw new Error(`Bad piece in ${order}`);
    if (event.type === "thinking" || event.type === "text") reply[event.type] += event.text;
    if (event.type === "call") reply.calls.push([event.name, ""]);
    if (event.type === "arguments") reply.calls.at(-1)[1] += event.json;
    if (event.type === "callEnd") reply.calls.at(-1)[1] = JSON.parse(reply.calls.at(-1)[1]);
  }
  const { reason, stop } = events.at(-1);
  if (reason !== "length") expect(order).not.toMatch(/call (arguments )*finish/);
  return { ...reply, reason, ...(stop !== undefined && { stop }) };
}

export async function eventsOf(model, request = {}) {
  const reply = await model.reply({ ...ASK, ...request });
  return (await Array.fromAsync(reply.events)).flat();
}

/** The reply to a script, which must be the same however its tokens are cut and delivered. */
export async function replyTo(script, request = {}, options = {}) {
  const ways = [...DELIVERIES.map((delivery) => ({ delivery })), { bytes: true }];
  const replies = [];
  for (const way of ways)
    replies.push(joined(await eventsOf(scriptedModel(script, { ...way, ...options }), request)));
  for (const reply of replies) expect(reply).toEqual(replies[0]);
  return replies[0];
}
