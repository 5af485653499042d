// What passes between the scheduler, which decides, and the runner, which has the device.

import type { RequestState } from "./request-state.ts";
import type { Acceptance } from "./speculative/adaptive-depth.ts";
import type { Drafts } from "./speculative/proposer.ts";

/** The most prompts in one prefill forward. Their number is padded to this, so that each size of chunk has one program. */
export const MAX_SHARED_PROMPTS = 16;

/** The work of one step. `rows` is the number of tokens for each request, but in prefill for all together. */
export type Batch = {
  readonly requests: readonly RequestState[];
  readonly rows: number;
} & Work;

type Work =
  /** The next `lengths` tokens of each prompt. A prompt's last chunk samples its first token. */
  | { readonly kind: "prefill"; readonly lengths: readonly number[] }
  /** Generated tokens that were forced, or lost to preemption. Decoding them gives the same bits again. */
  | { readonly kind: "recompute" }
  /** About `budget` multiply-adds of the image that one prompt needs next. */
  | { readonly kind: "encode"; readonly budget: number }
  /** About `ms` of reading one prompt's prefix from the disk, unless prefill at `msPerRow` would be much faster. */
  | { readonly kind: "restore"; readonly ms: number; readonly msPerRow?: number }
  /** Each request's last token and its drafts. With `ahead`, a lone request's next drafts may be queued too. */
  | { readonly kind: "decode"; readonly drafts: readonly Drafts[]; readonly ahead: boolean };

export interface BatchResult {
  /** From `submit` until the result was read. */
  readonly ms: number;
  /** The multiply-adds of an `encode` batch, or 0 if they say nothing of the device's speed. */
  readonly work?: number;
  /** A `restore` batch has given up, and its request must be opened again. */
  readonly missed?: boolean;
  /** For each request of a `decode` batch. */
  readonly acceptance?: readonly Acceptance[];
}

export interface Runner {
  readonly slots: number;
  /** Whether there is a prefix cache. */
  readonly caches: boolean;
  /** How many of a request's tokens the prefix cache would save it. */
  cachedLength(request: RequestState): number;
  /**
   * Gives a request a slot, its cached prefix, and KV for all its tokens. False if they do not fit. One that is
   * `alone` does without the prefix if it has to.
   */
  open(request: RequestState, alone: boolean): boolean;
  /** Gives an open request KV for `tokens` in all, at the cache's cost. False if that is too little. */
  reserve(request: RequestState, tokens: number): boolean;
  /** Frees its slot. If it has ended without a fault, the prefix cache keeps its state. */
  close(request: RequestState): void;
  /** Gives the device back some memory that no request uses. False if there is none. */
  shrink(): boolean;
  /** Queues a batch's forward, after which the next call is `collect`. If it throws `out_of_memory`, no request has changed. */
  submit(batch: Batch): void;
  /** Waits for that forward, passes its tokens through the requests' logits processors, and appends those that are kept. */
  collect(): BatchResult;
}
