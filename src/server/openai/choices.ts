// The envelope of chat completions and of plain ones: a list of choices, and their usage.

import { z } from "zod";
import type { Reply, ReplyEvent, Usage } from "../../chat/types.ts";
import { COMMENT, frame, newId, unixTime, type Writer } from "../api/api.ts";
import { Common, Flag, optional } from "../api/fields.ts";
import { timingsOf } from "../api/timings.ts";
import { Failure } from "../http/failure.ts";
import type { Limits } from "../http/limits.ts";

export const ChoicesBody = Common.extend({
  n: optional(z.int().min(1)),
  timings_per_token: Flag,
  return_progress: Flag,
  stream_options: optional(z.object({ include_usage: Flag })),
});

export function checkChoices(count: number, limits: Limits): void {
  if (count > limits.choices)
    throw new Failure(400, `The request asks for ${count} replies. Ask for at most ${limits.choices}.`, "n");
}

export interface Choice {
  /** The choice's fields in the chunk that carries the event, if one does. */
  take(event: ReplyEvent): object | undefined;
  whole(): object;
}

export const CHAT = { id: "chatcmpl-", chunk: "chat.completion.chunk", whole: "chat.completion" };
export const PLAIN = { id: "cmpl-", chunk: "text_completion", whole: "text_completion" };

export class ChoicesWriter implements Writer {
  private readonly head: object;
  private readonly usages: Usage[] = [];
  /** When the first reply left the queue. */
  private began: number | undefined;

  constructor(
    private readonly names: typeof CHAT,
    private readonly body: z.output<typeof ChoicesBody>,
    model: string,
    private readonly choices: readonly Choice[],
  ) {
    this.head = {
      id: newId(names.id),
      object: names.chunk,
      created: unixTime(),
      model: body.model ?? model,
      usage: body.stream_options?.include_usage ? null : undefined,
    };
  }

  open(): string {
    return COMMENT;
  }

  keepAlive(): string {
    return COMMENT;
  }

  write(event: ReplyEvent, index: number, reply: Reply): string {
    const fields = this.choices[index].take(event);
    if (!fields) return "";
    const choices = [{ index, logprobs: null, finish_reason: null, ...fields }];
    const timings = this.body.timings_per_token && reply.usage ? timingsOf(reply.usage) : undefined;
    const progress = event.type === "start" ? this.progressOf(reply) : undefined;
    if (event.type !== "finish") return frame({ ...this.head, choices, timings, prompt_progress: progress });
    this.usages[index] = event.usage;
    return frame({ ...this.head, choices, timings: timingsOf(event.usage) });
  }

  progress(index: number, reply: Reply): string {
    const progress = this.progressOf(reply);
    const nothing = this.names === CHAT ? { delta: {} } : { text: "" };
    const choices = [{ index, logprobs: null, finish_reason: null, ...nothing }];
    return progress ? frame({ ...this.head, choices, prompt_progress: progress }) : "";
  }

  close(): string {
    const wanted = this.body.stream_options?.include_usage;
    return `${wanted ? frame({ ...this.head, choices: [], ...this.totals() }) : ""}data: [DONE]\n\n`;
  }

  fail(failure: Failure): string {
    return frame({ error: failure.openai });
  }

  whole(): object {
    const choices = this.choices.map((choice, index) => ({ index, ...choice.whole() }));
    return { ...this.head, object: this.names.whole, choices, ...this.totals() };
  }

  /** Under llama.cpp's names. */
  private progressOf({ usage, prefilled }: Reply) {
    if (!this.body.return_progress || !usage) return undefined;
    this.began ??= performance.now();
    const elapsed = performance.now() - this.began;
    return { total: usage.prompt, cache: usage.cached, processed: prefilled, time_ms: Math.round(elapsed) };
  }

  /** A prompt counts once, however many choices continue it. */
  private totals() {
    const sum = (key: keyof Usage, stride = 1) =>
      this.usages.reduce((total, usage, index) => total + (index % stride ? 0 : usage[key]), 0);
    const prompt = sum("prompt", this.body.n);
    const usage = {
      prompt_tokens: prompt,
      completion_tokens: sum("generated"),
      total_tokens: prompt + sum("generated"),
      prompt_tokens_details: { cached_tokens: sum("cached", this.body.n) },
      completion_tokens_details: { reasoning_tokens: sum("reasoning") },
    };
    return { usage, timings: timingsOf(this.usages[0]) };
  }
}
