// What goes into the engine's loop, and what comes out. A request knows tokens, and nothing of text.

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
  /** No later prompt will hold the reply as it is generated, as when a template leaves out past thoughts. */
  readonly replyIsDropped?: boolean;
  /** The most tokens to add, forced ones included. The context may allow fewer. */
  readonly maxTokens: number;
  /** The default is greedy. */
  readonly sampling?: Sampling;
  /** Asks for each token's log-probability, and for this many of the likeliest tokens with theirs. */
  readonly logprobs?: number;
  /** Asks for the same of each token of the prompt, which is then computed whole. */
  readonly promptLogprobs?: boolean;
  /** Added to these tokens' logits. */
  readonly logitBias?: ReadonlyMap<number, number>;
  /** Only requests with the same salt share a prefix. */
  readonly cacheSalt?: string;
}

export interface SampledToken {
  readonly token: number;
  /** Of the raw logits, before any sampling setting or constraint. Only if the request asked. */
  readonly logprob?: number;
  readonly top?: readonly { readonly token: number; readonly logprob: number }[];
}

/**
 * - `go`: the token is kept.
 * - `stop`: the request is done. Nothing after the token is kept.
 * - an array: these tokens, at least one, follow in the token's place. The processor has already taken them in.
 */
export type Decision = "go" | "stop" | readonly number[];

export type Outcome = "stopped" | "length" | "cancelled" | Error;

export interface RequestCounts {
  /** Prompt tokens that came from the prefix cache. */
  readonly cached: number;
  readonly generated: number;
  /** Drafts that were proposed, and that were accepted. */
  readonly drafted: number;
  readonly accepted: number;
  /** Those of them that were prompt lookup's. The rest were the drafter's. */
  readonly lookupDrafted: number;
  readonly lookupAccepted: number;
  /** Milliseconds from leaving the queue to the first token, and from that to the last. */
  readonly prefillMs: number;
  readonly decodeMs: number;
}

export const NO_COUNTS: RequestCounts = {
  cached: 0,
  generated: 0,
  drafted: 0,
  accepted: 0,
  lookupDrafted: 0,
  lookupAccepted: 0,
  prefillMs: 0,
  decodeMs: 0,
};

/**
 * Follows one request token by token, on the engine's thread. It checks each token after sampling, because a mask
 * cannot precede drafts that are made on the device. A method that throws fails that request alone.
 */
export interface LogitsProcessor {
  /** The request has left the queue. */
  begin(cached: number): void;
  /** The prompt's log-probabilities, if the request asked, before any token. The first is NaN. */
  scored?(prompt: readonly SampledToken[]): void;
  /**
   * Whether the next token may be `token`. If not, another is sampled from `allowed`. Undefined means that it is
   * not known yet: the request sits out, and asks again at each step.
   */
  allows(token: number): boolean | undefined;
  /** Bit `t % 32` of word `t / 32` is set for each token t that may come next. */
  allowed(): Int32Array;
  take(sampled: SampledToken): Decision;
  /** Called once, and last. */
  end(outcome: Outcome, counts: RequestCounts): void;
}

/** How busy the engine is. */
export interface Load {
  readonly running: number;
  readonly queued: number;
  readonly slots: number;
  readonly cacheEntries: number;
  readonly cacheBytes: number;
  readonly kvTokens: number;
  readonly deviceBytes: number;
}

/** A request that the engine has taken, as it stands between steps. */
export interface RequestHandle {
  readonly counts: RequestCounts;
  /** The prompt tokens that are computed, cached ones included. */
  readonly prefilled: number;
  /** Set once its processor has been told of the end. */
  readonly outcome: Outcome | undefined;
  cancel(): void;
}

export interface EngineLoop {
  /** The most tokens that one request's prompt and output can have together. */
  readonly context: number;
  /** Queues a request. It throws `busy`, `context_too_large` or `bad_request` without calling the processor. */
  submit(request: EngineRequest, processor: LogitsProcessor): RequestHandle;
  /** Starts one batch, which the next call ends at the latest. False if there was nothing to do. */
  step(): boolean;
  /** Does a little of the work that is only for a loop with no request. False if there was none. */
  idle?(): boolean;
  load(): Load;
}
