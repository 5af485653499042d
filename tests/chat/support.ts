import { expect } from "bun:test";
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
