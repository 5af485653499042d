import { isLargeInteger, parseExact } from "../chat/exact-json.ts";
import type { ChosenLogprob, FinishReason, JsonObject, ReplyEvent, ToolCall, Usage } from "../chat/types.ts";

/** A whole reply. It is also an assistant's `Message`, to be sent back with the next turn. */
export interface Answer {
  readonly role: "assistant";
  readonly content: string;
  readonly reasoning: string;
  /** One that `length` cut short is left out. */
  readonly toolCalls: readonly ToolCall[];
  /** For each token of `content`, if the request asked for them. */
  readonly logprobs?: readonly ChosenLogprob[];
  readonly finish: FinishReason;
  readonly usage: Usage;
}

export async function collect(events: AsyncIterable<ReplyEvent>): Promise<Answer> {
  const toolCalls: ToolCall[] = [];
  let [content, reasoning, json] = ["", "", ""];
  let logprobs: ChosenLogprob[] | undefined;
  let call = { id: "", name: "" };
  for await (const event of events) {
    if (event.type === "text") {
      content += event.text;
      for (const token of event.logprobs ?? []) {
        logprobs ??= [];
        logprobs.push(token);
      }
    } else if (event.type === "thinking") reasoning += event.text;
    else if (event.type === "call") [call, json] = [{ id: event.id, name: event.name }, ""];
    else if (event.type === "arguments") json += event.json;
    else if (event.type === "callEnd")
      toolCalls.push({ ...call, arguments: parseExact(json, isLargeInteger) as JsonObject });
    else if (event.type === "finish") {
      return {
        role: "assistant",
        content,
        reasoning,
        toolCalls,
        ...(logprobs && { logprobs }),
        finish: event.reason,
        usage: event.usage,
      };
    }
  }
  throw new Error("A reply ended without finishing.");
}
