/** In bytes. */
interface Progress {
  readonly done: number;
  readonly total: number;
}

/**
 * Long file work that pauses after each chunk. Ending it early with `throw` or `return` removes whatever
 * it has half written, which is how a command answers Ctrl-C.
 */
export type Job<Result> = Generator<Progress, Result, undefined>;
