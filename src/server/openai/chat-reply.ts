import type { ReplyEvent } from "../../chat/types.ts";
import type { Choice } from "./choices.ts";
import { FreeformInput } from "./freeform.ts";
import { wireLogprob } from "./openai.ts";

const REASONS = { end: "stop", stop: "stop", tools: "tool_calls", length: "length" } as const;

interface Call {
  readonly id: string;
  readonly name: string;
  readonly freeform: FreeformInput | undefined;
  text: string;
}

function wireCall({ id, name, freeform, text }: Call) {
  return freeform
    ? { id, type: "custom", custom: { name, input: text } }
    : { id, type: "function", function: { name, arguments: text } };
}

/** One choice of a chat completion. */
export class ChatChoice implements Choice {
  private thinking = "";
  private text = "";
  private reason = "stop";
  private readonly calls: Call[] = [];
  private readonly logprobs: object[] = [];

  constructor(
    private readonly freeformTools: ReadonlySet<string>,
    private readonly withLogprobs: boolean,
    private readonly hidesThinking: boolean,
  ) {}

  take(event: ReplyEvent): object | undefined {
    switch (event.type) {
      case "start":
        // Without an empty `logprobs` here, OpenAI's stream helper counts the first token's twice.
        return { delta: { role: "assistant", content: "" }, logprobs: this.wrapped([]) };
      case "thinking":
        if (this.hidesThinking) return undefined;
        this.thinking += event.text;
        return { delta: { reasoning_content: event.text } };
      case "text": {
        const logprobs = event.logprobs?.map(wireLogprob) ?? [];
        this.text += event.text;
        for (const entry of logprobs) this.logprobs.push(entry);
        return { delta: { content: event.text }, logprobs: this.wrapped(logprobs) };
      }
      case "call": {
        const freeform = this.freeformTools.has(event.name) ? new FreeformInput() : undefined;
        const call = { id: event.id, name: event.name, freeform, text: "" };
        return { delta: { tool_calls: [{ index: this.calls.push(call) - 1, ...wireCall(call) }] } };
      }
      case "arguments":
        return this.extendCall(this.calls.at(-1)?.freeform?.push(event.json) ?? event.json);
      case "callEnd":
        return this.extendCall(this.calls.at(-1)?.freeform?.end() ?? "");
      case "finish":
        this.reason = REASONS[event.reason];
        return { delta: {}, finish_reason: this.reason };
    }
  }

  whole(): object {
    const called = this.calls.length > 0;
    const message = {
      role: "assistant",
      content: called ? this.text || null : this.text,
      refusal: null,
      reasoning_content: this.thinking || undefined,
      tool_calls: called ? this.calls.map(wireCall) : undefined,
    };
    return { message, logprobs: this.wrapped(this.logprobs), finish_reason: this.reason };
  }

  private extendCall(text: string): object | undefined {
    if (!text) return undefined;
    const index = this.calls.length - 1;
    const call = this.calls[index];
    call.text += text;
    const piece = call.freeform ? { custom: { input: text } } : { function: { arguments: text } };
    return { delta: { tool_calls: [{ index, ...piece }] } };
  }

  private wrapped(content: readonly object[]) {
    return this.withLogprobs ? { content, refusal: null } : null;
  }
}
