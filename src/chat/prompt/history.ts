// Brings the histories that clients send into one form, so that equal conversations give equal tokens.

import { inSchemaOrder } from "../output/tool-schema.ts";
import { badRequest } from "../request.ts";
import type { Content, Message, Part, Tool, ToolCall } from "../types.ts";

/** Some clients put a line that changes with every request at the very start of the prompt. */
const BILLING_LINE = /^x-anthropic-billing-header:.*(\r?\n)?/gim;
const ECHOED_THOUGHT = /^\s*<think>(.*?)(?:<\/think>\n{0,2}|$)/s;

export interface AssistantTurn {
  readonly role: "assistant";
  readonly text: string;
  readonly reasoning: string;
  readonly calls: readonly ToolCall[];
  /** The think block that was taken from the start of the text, as it was written. */
  readonly echo?: string;
}

export interface ToolResult {
  readonly parts: readonly Part[];
  readonly callId?: string;
}

/** What lies between one `<|im_start|>` and the next. No two text parts are neighbours. */
export type Turn =
  | { readonly role: "system"; readonly text: string }
  | { readonly role: "user"; readonly parts: readonly Part[] }
  | AssistantTurn
  | { readonly role: "tool"; readonly results: ToolResult[] };

export interface History {
  readonly system: string | undefined;
  readonly turns: readonly Turn[];
}

/** If the model `thinks`, a think block at the start of its text is its thought. */
export function historyOf(messages: readonly Message[], tools: readonly Tool[], thinks: boolean): History {
  const schemas = new Map(tools.map(({ name, parameters }) => [name, parameters]));
  const turns: Turn[] = [];
  for (const message of messages) {
    const last = turns.at(-1);
    if (message.role === "tool") {
      const result = { parts: partsOf(message.content), callId: message.callId };
      if (last?.role === "tool") last.results.push(result);
      else turns.push({ role: "tool", results: [result] });
    } else if (message.role === "assistant") {
      const calls = (message.toolCalls ?? []).map((call) => ({
        ...call,
        arguments: inSchemaOrder(call.arguments, schemas.get(call.name)),
      }));
      const given: AssistantTurn = {
        role: "assistant",
        text: textsOf(message).join(""),
        reasoning: message.reasoning ?? "",
        calls,
      };
      const turn = thinks ? withoutEcho(given) : given;
      if (last?.role === "assistant" && goesOn(last, turn)) turns[turns.length - 1] = joined(last, turn);
      else turns.push(turn);
    } else if (message.role === "user") {
      turns.push({ role: "user", parts: partsOf(message.content) });
    } else {
      const text = systemText(message);
      if (last?.role === "system")
        turns[turns.length - 1] = { role: "system", text: paragraphs(last.text, text) };
      else if (!last || text.trim() !== "") turns.push({ role: "system", text });
    }
  }
  const ordered = turns.map((turn, i) => inCallOrder(turn, turns[i - 1]));
  const [first] = ordered;
  return first?.role === "system"
    ? { system: first.text, turns: ordered.slice(1) }
    : { system: undefined, turns: ordered };
}

export function paragraphs(...texts: string[]): string {
  return texts
    .map((text) => text.trim())
    .filter(Boolean)
    .join("\n\n");
}

export function imagesOf(turn: Turn): Uint8Array[] {
  const holders = turn.role === "tool" ? turn.results : turn.role === "user" ? [turn] : [];
  return holders.flatMap(({ parts }) => parts.flatMap((part) => (part.type === "image" ? [part.data] : [])));
}

function partsOf(content: Content): Part[] {
  if (typeof content === "string") return [{ type: "text", text: content }];
  const parts: Part[] = [];
  for (const part of content) {
    const last = parts.at(-1);
    if (last?.type !== "text" || part.type !== "text") parts.push(part);
    else parts[parts.length - 1] = { type: "text", text: last.text + part.text };
  }
  return parts;
}

function textsOf({ role, content }: Message): string[] {
  if (typeof content === "string") return [content];
  return content.map((part) => {
    if (part.type === "text") return part.text;
    throw badRequest(
      `A message of the ${role} cannot hold an image. Put it in a user's or a tool's message.`,
    );
  });
}

function systemText(message: Message): string {
  const texts = textsOf(message).map((text) => text.replace(BILLING_LINE, ""));
  return texts.join("");
}

function withoutEcho(turn: AssistantTurn): AssistantTurn {
  const [echo, thought] = ECHOED_THOUGHT.exec(turn.text) ?? [];
  if (!echo) return turn;
  return { ...turn, text: turn.text.slice(echo.length), reasoning: turn.reasoning || thought, echo };
}

/** Whether two messages are one reply that a client has split: its thought, then its text, then its calls. */
function goesOn(first: AssistantTurn, second: AssistantTurn): boolean {
  if (second.reasoning !== "") return false;
  return second.text === "" ? second.calls.length > 0 : first.text === "" && first.calls.length === 0;
}

function joined(first: AssistantTurn, second: AssistantTurn): AssistantTurn {
  return { ...first, text: first.text + second.text, calls: first.calls.concat(second.calls) };
}

/** The prompt has no call ids, so the model matches results to calls by their order. */
function inCallOrder(turn: Turn, before: Turn | undefined): Turn {
  if (turn.role !== "tool" || before?.role !== "assistant") return turn;
  const places = new Map(before.calls.flatMap(({ id }, i) => (id ? [[id, i] as const] : [])));
  const placed = turn.results.map((result, i) => ({ result, place: places.get(result.callId ?? "") ?? i }));
  return { role: "tool", results: placed.sort((a, b) => a.place - b.place).map(({ result }) => result) };
}
