// What the scheduler runs. A job knows tokens, and nothing of text.

import type { Image } from "../model/vision/image.ts";
import type { Sampling } from "./sampler.ts";

/** An image whose features take the place of the prompt's tokens from `start` on. */
export interface PlacedImage extends Image {
  readonly start: number;
}

/** Plain data, so it can cross to another thread. */
export interface EngineRequest {
  readonly prompt: readonly number[];
  /** In the order of `start`. */
  readonly images?: readonly PlacedImage[];
  /** Rising prompt lengths at which a later request is likely to branch off, such as the system turn's end. */
  readonly branchPoints?: readonly number[];
  /** The most tokens to add, those that the guide forces included. The context may allow fewer. */
  readonly maxTokens: number;
  /** The default is greedy. */
  readonly sampling?: Sampling;
  /** Asks for each token's log-probability, and for this many of the likeliest tokens with theirs. */
  readonly logprobs?: number;
  /** Only jobs with the same salt share a prefix. */
  readonly cacheSalt?: string;
}

export interface SampledToken {
  readonly token: number;
  /** Of the raw logits, before any sampling setting or constraint. Only if the job asked. */
  readonly logprob?: number;
  readonly top?: readonly { readonly token: number; readonly logprob: number }[];
}

/**
 * - `go`: the token stands.
 * - `stop`: the job is done. Nothing after the token is kept.
 * - an array: these tokens, at least one, follow in the token's place. The guide has already taken them in.
 */
export type Decision = "go" | "stop" | readonly number[];

export interface RequestCounts {
  /** Prompt tokens that came from the prefix cache. */
  readonly cached: number;
  readonly generated: number;
  /** Drafts that were made, and that stood. */
  readonly drafted: number;
  readonly accepted: number;
  /** Milliseconds from leaving the queue to the first token, and from that to the last. */
  readonly prefillMs: number;
  readonly decodeMs: number;
}

/** Follows one job token by token, on the scheduler's thread. A method that throws fails that job alone. */
export interface LogitsProcessor {
  /** The job has left the queue. */
  begin(cached: number): void;
  /** Whether the next token may be `token`. If the model's draw is refused, it draws again from `allowed`. */
  allows(token: number): boolean;
  /** Bit `t % 32` of word `t / 32` is set for each token t that may come next. */
  allowed(): Int32Array;
  take(choice: SampledToken): Decision;
  /** Called once, and last. */
  end(outcome: "stopped" | "length" | "cancelled" | Error, counts: RequestCounts): void;
}

/** How busy a runner is. */
export interface Load {
  readonly running: number;
  readonly queued: number;
  readonly slots: number;
  readonly cacheEntries: number;
  readonly cacheBytes: number;
  readonly kvTokens: number;
  readonly deviceBytes: number;
}

export interface EngineLoop {
  /** The most tokens that one job's prompt and output can have together. */
  readonly context: number;
  /**
   * Queues a job and returns a function that cancels it. It throws `busy`, `context_too_large` or `bad_request`
   * without calling the guide.
   */
  submit(job: EngineRequest, guide: LogitsProcessor): () => void;
  /** Does a short piece of work, about one pass. False if there was none to do. */
  step(): boolean;
  load(): Load;
}
