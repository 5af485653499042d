// Runs the proposer over a known reply, in place of a model, on a simulated clock.

import { PromptLookup } from "../../src/model/drafters/lookup.ts";

/** A step's time in plain steps, by its number of drafts. */
export const STEP_COST = { gpu: (width) => 1 + 0.035 * width, cpu: (width) => 1 + 0.45 * width };

/** `reply[0]` is the prefill's token. `drafter(position, depth)` stands in for one with weights. */
export function replay(proposer, prompt, reply, { cost = STEP_COST.gpu, drafter } = {}) {
  const lookup = new PromptLookup([...prompt, reply[0]], prompt.length);
  const rounds = [];
  for (let done = 1; done < reply.length; ) {
    const [given] = proposer.propose([lookup], (depth) => depth);
    const depth = Array.isArray(given) ? 0 : (given.depth ?? given);
    const own = depth > 0 ? drafter(done, depth) : [];
    const drafts = Array.isArray(given) ? given : (given.revise?.(own) ?? own);
    let accepted = 0;
    while (done + accepted + 1 < reply.length && drafts[accepted] === reply[done + accepted]) accepted++;
    const time = cost(drafts.length, depth);
    const [sources] = proposer.learn([{ drafts, accepted }], time);
    rounds.push({ ...sources, rows: drafts.length + 1, tokens: accepted + 1, time });
    lookup.append(reply.slice(done, done + accepted + 1));
    done += accepted + 1;
  }
  const sum = (key) => rounds.reduce((total, round) => total + round[key], 0);
  return { rounds, rows: sum("rows"), time: sum("time") };
}
