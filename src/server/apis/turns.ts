import type { Message, Part, ToolCall } from "../../chat/types.ts";

interface Turn {
  readonly role: "assistant";
  readonly content: Part[];
  reasoning?: string;
  readonly toolCalls: ToolCall[];
}

/** Builds messages from APIs that send an assistant's thinking, text and calls as separate pieces. */
export class Turns {
  readonly messages: Message[] = [];
  private open: Turn | undefined;

  /** Any message but the assistant's, whose turn it ends. */
  add(message: Message): void {
    this.open = undefined;
    this.messages.push(message);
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
