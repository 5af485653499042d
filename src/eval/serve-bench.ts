// What `mlxfast bench-serve` measures through HTTP.

import { z } from "zod";
import { Random } from "../util/random.ts";
import { jointRate, type LoadClient, type TimedReply } from "./load-client.ts";
import { median } from "./speed.ts";

const FEW_TOOLS = 2;
const CROWD = 8;
const FOLLOW_UPS = 3;
const SHORT_TOKENS = 8;
/** Ids below this are plain text in any vocabulary. */
const PLAIN_IDS = 900;
const WORDS = "the of and to in is that for it as with was on be by at this from or an".split(" ");

export interface Workload {
  readonly streams: readonly number[];
  readonly promptTokens: number;
  readonly tokens: number;
  /** The conversation that the follow-up continues. */
  readonly cachedTokens: number;
  /** The many tools that are compared with a few. */
  readonly tools: number;
}

export interface StreamSpeed {
  readonly streams: number;
  /** In all, while every stream was decoding. */
  readonly tokensPerSecond?: number;
  /** From the first request to the last token, prompts included. */
  readonly overallTokensPerSecond: number;
  readonly medianFirstTokenMs: number;
}

export interface Served {
  readonly batches: readonly StreamSpeed[];
  /** The median of a few turns. */
  readonly followUp: {
    readonly promptTokens: number;
    readonly cachedTokens: number;
    readonly firstTokenMs: number;
  };
  readonly tools: readonly {
    readonly tools: number;
    readonly promptTokens: number;
    readonly tokensPerSecond?: number;
  }[];
  readonly shortOvertakesLong: boolean;
  readonly sameTextInCrowd: boolean;
}

const toolsOf = (count: number) =>
  Array.from({ length: count }, (_, index) => ({
    type: "function",
    function: {
      name: `tool_${index}`,
      parameters: { type: "object", properties: { path: { type: "string" } }, required: ["path"] },
    },
  }));

/** Every prompt is new, so that only the follow-up is helped by the prefix cache. */
export class ServeBench {
  private readonly random = new Random(1, "served prompts");

  constructor(
    private readonly client: LoadClient,
    private readonly workload: Workload,
    private readonly say: (line: string) => void,
  ) {}

  async firstToken(): Promise<TimedReply> {
    return this.client.reply({ prompt: this.prompt(SHORT_TOKENS), max_tokens: 1 });
  }

  async measure(): Promise<Served> {
    const { streams, tokens } = this.workload;
    await this.together(2, Math.min(tokens, 64));
    const batches: StreamSpeed[] = [];
    for (const count of streams) batches.push(await this.step(`streams: ${count}`, () => this.batch(count)));
    return {
      batches,
      followUp: await this.step("a follow-up", () => this.followUp()),
      tools: await this.step("tools", () => this.tools()),
      shortOvertakesLong: await this.step("a short answer behind a long one", () => this.overtakes()),
      sameTextInCrowd: await this.step("one request alone and in a crowd", () => this.sameInCrowd()),
    };
  }

  private step<T>(name: string, measure: () => Promise<T>): Promise<T> {
    this.say(`Measuring ${name}`);
    return measure();
  }

  private prompt(length = this.workload.promptTokens): number[] {
    return Array.from({ length }, () => this.random.below(PLAIN_IDS));
  }

  private words(count: number): string {
    return Array.from({ length: count }, () => WORDS[this.random.below(WORDS.length)]).join(" ");
  }

  private together(count: number, max_tokens = this.workload.tokens): Promise<TimedReply[]> {
    return Promise.all(
      Array.from({ length: count }, () => this.client.reply({ prompt: this.prompt(), max_tokens })),
    );
  }

  private async batch(streams: number): Promise<StreamSpeed> {
    const replies = await this.together(streams);
    const milliseconds = Math.max(...replies.map(({ ended }) => ended)) - replies[0].sent;
    return {
      streams,
      tokensPerSecond: jointRate(replies),
      overallTokensPerSecond: (1000 * replies.reduce((sum, { tokens }) => sum + tokens, 0)) / milliseconds,
      medianFirstTokenMs: median(replies.map(({ first, sent }) => first - sent)),
    };
  }

  private async count(content: string, tools = toolsOf(0)): Promise<number> {
    const response = await this.client.post("/v1/messages/count_tokens", {
      messages: [{ role: "user", content }],
      tools: tools.map(({ function: { name, parameters } }) => ({ name, input_schema: parameters })),
    });
    return z.object({ input_tokens: z.int() }).parse(await response.json()).input_tokens;
  }

  /** A message that makes a prompt of about `tokens`. */
  private async filler(tokens: number, tools = toolsOf(0)): Promise<string> {
    const [empty, sample] = [await this.count("a", tools), await this.count(this.words(4096), tools)];
    return this.words(Math.max(1, Math.ceil(((tokens - empty) * 4096) / (sample - empty))));
  }

  private async followUp(): Promise<Served["followUp"]> {
    const messages = [{ role: "user", content: await this.filler(this.workload.cachedTokens) }];
    const turns: TimedReply[] = [];
    while (turns.length <= FOLLOW_UPS) {
      const reply = await this.client.reply({ messages, reasoning_effort: "none", max_tokens: SHORT_TOKENS });
      messages.push({ role: "assistant", content: reply.text }, { role: "user", content: this.words(16) });
      turns.push(reply);
    }
    const waitOf = ({ first, sent }: TimedReply): number => first - sent;
    const firstTokenMs = median(turns.slice(1).map(waitOf));
    const { promptTokens, cachedTokens } = turns.find((turn) => waitOf(turn) === firstTokenMs) as TimedReply;
    return { promptTokens, cachedTokens, firstTokenMs };
  }

  private async tools(): Promise<Served["tools"]> {
    const length = await this.count(this.words(16), toolsOf(this.workload.tools));
    const results: Served["tools"][number][] = [];
    for (const count of [FEW_TOOLS, this.workload.tools]) {
      const tools = toolsOf(count);
      const messages = [{ role: "user", content: await this.filler(length, tools) }];
      const reply = await this.client.reply({
        messages,
        tools,
        reasoning_effort: "none",
        max_tokens: this.workload.tokens,
      });
      results.push({ tools: count, promptTokens: reply.promptTokens, tokensPerSecond: jointRate([reply]) });
    }
    return results;
  }

  private async overtakes(): Promise<boolean> {
    const begun = Promise.withResolvers<void>();
    const long = this.client.reply(
      { prompt: this.prompt(), max_tokens: 2 * this.workload.tokens },
      begun.resolve,
    );
    await Promise.race([begun.promise, long]);
    const short = this.client.reply({ prompt: this.prompt(32), max_tokens: SHORT_TOKENS });
    const [story, answer] = await Promise.all([long, short]);
    return answer.ended < story.ended;
  }

  private async sameInCrowd(): Promise<boolean> {
    const request = { prompt: this.prompt(), max_tokens: Math.min(this.workload.tokens, 128) };
    const alone = await this.client.reply(request);
    const [, among] = await Promise.all([
      this.together(CROWD - 1, 2 * request.max_tokens),
      this.client.reply(request),
    ]);
    return alone.text !== "" && alone.text === among.text;
  }
}
