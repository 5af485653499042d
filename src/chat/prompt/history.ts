// Brings the histories that clients send into one form, so that equal conversations give equal tokens.

import { inSchemaOrder } from "../output/tool-schema.ts";
import { badRequest } from "../request.ts";
import type { Content, Message, Part, Tool, ToolCall } from "../types.ts";

/** Some clients put a line that changes with every request at the very start of the prompt. */
const BILLING_LINE = /^x-anthropic-billing-header:.*(\r?\n)?/gim;
const ECHOED_THOUGHT = /^\s*<think>(.*?)(?:<\/think>\n{0,2}|$)/s;
const NO_RESULT: ToolResult = { parts: [{ type: "text", text: "[This call has no result.]" }] };
const LABEL_LENGTH = 200;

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
  const assistants = new Set(
    messages.flatMap((message) => (message.role === "assistant" && message.name) || []),
  );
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
        text: textsOf({ ...message, content: assistants.size > 1 ? spoken(message) : message.content }).join(
          "",
        ),
        reasoning: message.reasoning ?? "",
        calls,
      };
      const turn = thinks ? withoutEcho(given) : given;
      if (last?.role === "assistant" && goesOn(last, turn)) turns[turns.length - 1] = joined(last, turn);
      else turns.push(turn);
    } else if (message.role === "user") {
      turns.push({ role: "user", parts: partsOf(spoken(message)) });
    } else {
      const text = systemText(message);
      if (last?.role === "system")
        turns[turns.length - 1] = { role: "system", text: paragraphs(last.text, text) };
      else if (!last || text.trim() !== "") turns.push({ role: "system", text });
    }
  }
  const ordered = inCallOrder(turns);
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

/** The results, with text in the place of some of their images. */
export function withNotes(results: readonly ToolResult[], notes: ReadonlyMap<Uint8Array, string>): Turn {
  const noted = (part: Part): Part => {
    const text = part.type === "image" && notes.get(part.data);
    return text ? { type: "text", text } : part;
  };
  return { role: "tool", results: results.map(({ parts }) => ({ parts: partsOf(parts.map(noted)) })) };
}

/** Templates show no names, so a speaker's name goes before the text, as in a transcript. */
function spoken({ name, content }: { name?: string; content: Content }): Content {
  if (!name || content.length === 0) return content;
  return [{ type: "text", text: `${name}: ` }, ...partsOf(content)];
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

/**
 * The prompt has no call ids, so the model matches results to calls by their order. A call that was passed over gets
 * a note in its result's place, and a result that is apart from its call says which call that was.
 */
function inCallOrder(turns: readonly Turn[]): Turn[] {
  const earlier = new Map<string | undefined, ToolCall>();
  return turns.map((turn, i) => {
    if (turn.role === "assistant") for (const call of turn.calls) if (call.id) earlier.set(call.id, call);
    if (turn.role !== "tool") return turn;
    const before = turns[i - 1];
    const calls = before?.role === "assistant" ? before.calls : [];
    const places = Map.groupBy([...calls.keys()].reverse(), (place) => calls[place].id || undefined);
    const placed: (ToolResult | undefined)[] = [];
    const [unknown, apart]: ToolResult[][] = [[], []];
    for (const result of turn.results) {
      const call = earlier.get(result.callId);
      const place = call && places.get(result.callId)?.pop();
      if (place !== undefined) placed[place] = result;
      else if (call) apart.push(labelled(result, call));
      else unknown.push(result);
    }
    for (let place = 0, next = 0; next < unknown.length; place++) placed[place] ??= unknown[next++];
    const length = Math.max(placed.length, apart.length > 0 ? calls.length : 0);
    return {
      role: "tool",
      results: [...Array.from({ length }, (_, place) => placed[place] ?? NO_RESULT), ...apart],
    };
  });
}

function labelled({ parts }: ToolResult, { name, arguments: values }: ToolCall): ToolResult {
  const call = `${name} ${JSON.stringify(values)}`.slice(0, LABEL_LENGTH).toWellFormed();
  return { parts: partsOf([{ type: "text", text: `[The result of the earlier call ${call}]\n` }, ...parts]) };
}
