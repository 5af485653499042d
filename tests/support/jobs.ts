import { Scheduler } from "../../src/engine/scheduler.ts";

export const HOT = { temperature: 0.9, topK: 40, presence: 0.4, frequency: 0.2, repetition: 1.3, seed: 7 };

/** A scheduler with room for `entries` checkpoints of the tiny pack, whichever drafter it has. */
export function schedulerOn(engine, { entries = 0, ...options } = {}) {
  const drafted = engine.drafter !== undefined && options.depth !== 0;
  const each = engine.stateOf(0, 0, drafted).reduce((sum, { bytes }) => sum + bytes, 0);
  const defaults = { context: 1e6, maxQueue: 16, cacheBytes: entries * each, depth: "auto", lookup: false };
  return new Scheduler(engine, { ...defaults, ...options });
}

/** Submits a job, and returns a record of what its guide hears. `rules` may give `allows` and `take`. */
export function submit(scheduler, job, { allows = () => true, take = () => "go" } = {}) {
  const seen = { tokens: [], choices: [], cached: undefined, outcome: undefined, counts: undefined, ends: 0 };
  seen.cancel = scheduler.submit(job, {
    begin: (cached) => {
      seen.cached = cached;
    },
    allows: (token) => allows(token, seen.tokens.length),
    allowed: () => {
      const mask = new Int32Array(32);
      for (let token = 0; token < 1024; token++)
        if (allows(token, seen.tokens.length)) mask[token >> 5] |= 1 << token;
      return mask;
    },
    take: (choice) => {
      const verdict = take(choice.token, seen.tokens.length);
      seen.choices.push(choice);
      seen.tokens.push(...(Array.isArray(verdict) ? verdict : [choice.token]));
      return verdict;
    },
    end: (outcome, counts) => Object.assign(seen, { outcome, counts, ends: seen.ends + 1 }),
  });
  return seen;
}

export function drain(scheduler) {
  for (let steps = 0; scheduler.step(); steps++)
    if (steps > 100_000) throw new Error("The scheduler is stuck.");
}

export function run(scheduler, job, rules = undefined) {
  const seen = submit(scheduler, job, rules);
  drain(scheduler);
  if (seen.outcome instanceof Error) throw seen.outcome;
  return seen;
}
