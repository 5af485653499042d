export interface Progress {
  readonly done: number;
  readonly total: number;
}

/** Called with the bytes handled so far and the bytes to handle in all. */
export type OnProgress = (done: number, total: number) => void;

/**
 * Long file work that pauses after each chunk. Ending it early with `throw` or `return` removes whatever
 * it has half written, which is how a command answers Ctrl-C.
 */
export type Job<Result> = Generator<Progress, Result, undefined>;

export function runJob<Result>(job: Job<Result>, onProgress?: OnProgress): Result {
  for (let step = job.next(); ; step = job.next()) {
    if (step.done) return step.value;
    try {
      onProgress?.(step.value.done, step.value.total);
    } catch (error) {
      job.throw(error);
      throw error;
    }
  }
}
