/** In bytes. */
interface Progress {
  readonly done: number;
  readonly total: number;
  /** Names a part of the job that has a total of its own. */
  readonly stage?: string;
}

/**
 * Long file work that pauses after each chunk. Ending it early with `throw` or `return` removes whatever
 * it has half written, which is how a command answers Ctrl-C.
 */
export type Job<Result> = Generator<Progress, Result, undefined>;
