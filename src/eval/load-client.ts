// A client that times a server's replies.

import { EventSourceParserStream } from "eventsource-parser/stream";
import { z } from "zod";
import { EngineError } from "../util/errors.ts";

const Text = z.string().nullish();
const Chunk = z.object({
  choices: z
    .array(z.object({ text: Text, delta: z.object({ content: Text, reasoning_content: Text }).optional() }))
    .default([]),
  usage: z
    .object({
      prompt_tokens: z.int(),
      completion_tokens: z.int(),
      prompt_tokens_details: z.object({ cached_tokens: z.int() }),
    })
    .nullish(),
  error: z.object({ message: z.string() }).optional(),
});

/** Times are those of `performance.now`. */
export interface TimedReply {
  readonly sent: number;
  readonly pieces: readonly { readonly at: number; readonly text: string }[];
  /** When the first piece came, or the end if there was none. */
  readonly first: number;
  readonly ended: number;
  readonly text: string;
  readonly promptTokens: number;
  readonly cachedTokens: number;
  readonly tokens: number;
}

function fail(reason: string): never {
  throw new EngineError("worker_failure", `The server failed a request: ${reason}`);
}

export class LoadClient {
  constructor(private readonly url: string) {}

  async post(path: string, body: object): Promise<Response> {
    const response = await fetch(this.url + path, {
      method: "POST",
      headers: { "content-type": "application/json" },
      body: JSON.stringify({ model: "bench", ...body }),
    });
    return response.ok ? response : fail(`HTTP ${response.status}, ${await response.text()}`);
  }

  /** A greedy reply of exactly `max_tokens`, from /v1/completions if `body` has a prompt, else from the chat API. */
  async reply(body: object, onFirst?: () => void): Promise<TimedReply> {
    const sent = performance.now();
    const fixed = { stream: true, stream_options: { include_usage: true }, temperature: 0, ignore_eos: true };
    const response = await this.post("prompt" in body ? "/v1/completions" : "/v1/chat/completions", {
      ...fixed,
      ...body,
    });
    const pieces: TimedReply["pieces"][number][] = [];
    let usage: z.infer<typeof Chunk>["usage"];
    const events = response.body
      ?.pipeThrough(new TextDecoderStream())
      .pipeThrough(new EventSourceParserStream());
    for await (const { data } of events ?? []) {
      if (data === "[DONE]") continue;
      const at = performance.now();
      const chunk = Chunk.parse(JSON.parse(data));
      if (chunk.error) fail(chunk.error.message);
      const [{ text, delta } = {}] = chunk.choices;
      const piece = text || delta?.content || delta?.reasoning_content;
      if (piece && pieces.push({ at, text: piece }) === 1) onFirst?.();
      usage = chunk.usage ?? usage;
    }
    if (!usage) fail("the stream ended without its usage.");
    const ended = performance.now();
    return {
      sent,
      pieces,
      first: pieces[0]?.at ?? ended,
      ended,
      text: pieces.map(({ text }) => text).join(""),
      promptTokens: usage.prompt_tokens,
      cachedTokens: usage.prompt_tokens_details.cached_tokens,
      tokens: usage.completion_tokens,
    };
  }
}

/**
 * Tokens a second, in all, while every reply was decoding; undefined if they never all were. A stream does not
 * say which tokens a piece holds, so a reply's tokens are shared among its pieces by their length.
 */
export function jointRate(replies: readonly TimedReply[]): number | undefined {
  const from = Math.max(...replies.map(({ first }) => first));
  const to = Math.min(...replies.map(({ pieces }) => pieces.at(-1)?.at ?? 0));
  if (to <= from) return undefined;
  const tokens = replies.reduce((sum, reply) => {
    const inside = reply.pieces.filter(({ at }) => at > from && at <= to);
    return sum + (reply.tokens * inside.map(({ text }) => text).join("").length) / reply.text.length;
  }, 0);
  return (1000 * tokens) / (to - from);
}
