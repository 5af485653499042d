// POST /v1/completions

import { z } from "zod";
import type { ChosenLogprob, ReplyEvent } from "../../chat/types.ts";
import { checkBody } from "../body.ts";
import type { Api } from "./api.ts";
import { type Choice, ChoicesBody, ChoicesWriter, checkChoices, PLAIN } from "./choices.ts";
import { Alternatives, optional, replyOptions, TokenLimit, unsupported } from "./fields.ts";
import { finite } from "./openai.ts";

/** Nothing is checked after such a fault. */
const LAST = { abort: true };
const Prompt = z.union([z.string(), z.array(z.int(LAST).min(0, LAST)).min(1, LAST)]);

const Body = ChoicesBody.extend({
  prompt: z.union([Prompt.transform((prompt) => [prompt]), z.array(Prompt).min(1)]),
  // 16 is OpenAI's default, and null lifts it.
  max_tokens: TokenLimit.prefault(16),
  logprobs: Alternatives,
  echo: unsupported("Only new tokens and their log-probabilities are returned"),
  suffix: unsupported("Put the fill-in-the-middle markers in the prompt"),
  best_of: optional(z.literal(1, "That is not supported. Use n, and choose among the replies")),
});

export const completions: Api = (json, { model, limits }) => {
  const body = checkBody(Body, json);
  const { n = 1, logprobs } = body;
  checkChoices(n * body.prompt.length, limits);
  const requests = body.prompt.flatMap((prompt) =>
    Array.from({ length: n }, (_, i) => ({
      ...replyOptions(body, i),
      prompt,
      maxTokens: body.max_tokens,
      logprobs,
    })),
  );
  const choices = requests.map(() => new TextChoice(logprobs !== undefined));
  return { requests, stream: body.stream === true, writer: new ChoicesWriter(PLAIN, body, model, choices) };
};

class TextChoice implements Choice {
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
      top_logprobs: tokens.map(({ top }) =>
        Object.fromEntries(top.map((one) => [one.text, finite(one.logprob)])),
      ),
      text_offset: this.offsets.slice(first, -1),
    };
  }
}
