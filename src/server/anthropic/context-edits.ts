// The edits of `context_management`, with the defaults that Anthropic documents.

import { z } from "zod";
import type { ChatRequest, Message, ToolCall } from "../../chat/types.ts";
import { optional } from "../api/fields.ts";
import { type Count, checkNoCompaction, type Shorten } from "../api/shorten.ts";

const CLEARED = "[This result was cleared to save room.]";

const amount = <const T extends string>(...types: T[]) =>
  optional(z.object({ type: z.literal(types), value: z.int().min(0) }));

const ClearToolUses = z.object({
  type: z.literal("clear_tool_uses_20250919"),
  trigger: amount("input_tokens", "tool_uses"),
  keep: amount("tool_uses"),
  clear_at_least: amount("input_tokens"),
  exclude_tools: optional(z.array(z.string())),
  clear_tool_inputs: optional(z.union([z.boolean(), z.array(z.string())])),
});

const Edit = z.discriminatedUnion("type", [
  ClearToolUses,
  z.object({
    type: z.literal("clear_thinking_20251015"),
    keep: optional(z.union([z.object({ type: z.string(), value: optional(z.int()) }), z.literal("all")])),
  }),
  z.object({ type: z.literal("compact_20260112"), trigger: amount("input_tokens") }),
]);

/** Each may count the prompt twice. */
export const Edits = z.array(Edit).max(16);

/** `report` hears of each clearing of tool uses, in the API's own form. */
export function applyEdits(edits: z.output<typeof Edits>, report: (applied: object) => void): Shorten {
  return async (given, count) => {
    let request = given;
    for (const edit of edits) {
      if (edit.type === "compact_20260112")
        checkNoCompaction(await count(request), edit.trigger?.value ?? 150_000);
      else if (edit.type === "clear_tool_uses_20250919")
        request = await clearToolUses(request, edit, count, report);
      else {
        const all = edit.keep === "all" || edit.keep?.type === "all";
        request = clearThinking(request, all ? Number.POSITIVE_INFINITY : (Object(edit.keep).value ?? 1));
      }
    }
    return request;
  };
}

/** A turn is all that the assistant did for one question. */
function clearThinking(request: ChatRequest, turns: number): ChatRequest {
  const questions = request.messages.flatMap(({ role }, i) => (role === "user" ? i : []));
  const first = questions[questions.length - turns] ?? 0;
  return {
    ...request,
    preserveThinking: request.preserveThinking ?? turns > 1,
    messages: request.messages.map((message, i) =>
      message.role === "assistant" && i < first ? { ...message, reasoning: undefined } : message,
    ),
  };
}

async function clearToolUses(
  request: ChatRequest,
  edit: z.output<typeof ClearToolUses>,
  count: Count,
  report: (applied: object) => void,
): Promise<ChatRequest> {
  const { trigger = { type: "input_tokens", value: 100_000 }, clear_tool_inputs: inputs = false } = edit;
  const calls = request.messages.flatMap(
    (message) => (message.role === "assistant" && message.toolCalls) || [],
  );
  const before = await count(request);
  if ((trigger.type === "tool_uses" ? calls.length : before) <= trigger.value) return request;

  const [excluded, emptied] = [new Set(edit.exclude_tools), new Set(Array.isArray(inputs) ? inputs : [])];
  const old = calls
    .slice(0, Math.max(0, calls.length - (edit.keep?.value ?? 3)))
    .filter(({ name }) => !excluded.has(name));
  const ids = new Set(old.flatMap(({ id }) => id ?? []));
  const clearedCall = (call: ToolCall): ToolCall =>
    ids.has(call.id ?? "") && (inputs === true || emptied.has(call.name)) ? { ...call, arguments: {} } : call;
  const messages = request.messages.map((message): Message => {
    if (message.role === "assistant") return { ...message, toolCalls: message.toolCalls?.map(clearedCall) };
    return message.role === "tool" && ids.has(message.callId ?? "")
      ? { ...message, content: CLEARED }
      : message;
  });
  const saved = before - (await count({ ...request, messages }));
  if (ids.size === 0 || saved < (edit.clear_at_least?.value ?? 0)) return request;
  report({ type: edit.type, cleared_tool_uses: ids.size, cleared_input_tokens: saved });
  return { ...request, messages };
}
