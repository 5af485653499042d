import type { Message, Part, ToolCall } from "../../chat/types.ts";

interface Turn {
  readonly role: "assistant";
  readonly content: Part[];
  reasoning?: string;
  readonly toolCalls: ToolCall[];
}

/** The template joins texts with nothing between them, but on these APIs each is a paragraph of its own. */
function apart(part: Part, index: number, parts: readonly Part[]): Part {
  const before = parts[index - 1];
  if (part.type !== "text" || before?.type !== "text") return part;
  return /\S\S/.test(before.text.slice(-1) + part.text.slice(0, 1))
    ? { ...part, text: `\n${part.text}` }
    : part;
}

/** Builds messages from APIs that send an assistant's thinking, text and calls as separate pieces. */
export class Turns {
  readonly messages: Message[] = [];
  private open: Turn | undefined;

  /** Any message but the assistant's, whose turn it ends. */
  add(message: Message): void {
    const { content } = message;
    this.open = undefined;
    this.messages.push({ ...message, content: typeof content === "string" ? content : content.map(apart) });
  }

  think(text: string): void {
    if (!text) return;
    const turn = this.turn();
    turn.reasoning = turn.reasoning ? `${turn.reasoning}\n\n${text}` : text;
  }

  say(parts: readonly Part[]): void {
    const { content } = this.turn();
    for (const part of parts) content.push(part);
  }

  call(call: ToolCall): void {
    this.turn().toolCalls.push(call);
  }

  private turn(): Turn {
    if (!this.open) {
      this.open = { role: "assistant", content: [], toolCalls: [] };
      this.messages.push(this.open);
    }
    return this.open;
  }
}
