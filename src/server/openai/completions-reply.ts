import type { ChosenLogprob, ReplyEvent } from "../../chat/types.ts";
import type { Choice } from "./choices.ts";
import { finite } from "./openai.ts";

/** One choice of a plain completion. */
export class TextChoice implements Choice {
  private text = "";
  private reason = "stop";
  private readonly tokens: ChosenLogprob[] = [];
  private readonly offsets = [0];

  constructor(private readonly withLogprobs: boolean) {}

  take(event: ReplyEvent): object | undefined {
    if (event.type === "finish") {
      if (event.reason === "length") this.reason = "length";
      return { text: "", finish_reason: this.reason };
    }
    if (event.type !== "text") return undefined;
    const first = this.tokens.length;
    this.text += event.text;
    for (const token of event.logprobs ?? []) {
      this.offsets.push(this.offsets[this.tokens.length] + [...token.text].length);
      this.tokens.push(token);
    }
    return { text: event.text, logprobs: this.logprobsFrom(first) };
  }

  whole(): object {
    return { text: this.text, logprobs: this.logprobsFrom(0), finish_reason: this.reason };
  }

  private logprobsFrom(first: number) {
    if (!this.withLogprobs) return null;
    const tokens = this.tokens.slice(first);
    return {
      tokens: tokens.map(({ text }) => text),
      token_logprobs: tokens.map(({ logprob }) => finite(logprob)),
      // The chosen token is always among them.
      top_logprobs: tokens.map((chosen) =>
        Object.fromEntries([...chosen.top, chosen].map((one) => [one.text, finite(one.logprob)])),
      ),
      text_offset: this.offsets.slice(first, -1),
    };
  }
}
