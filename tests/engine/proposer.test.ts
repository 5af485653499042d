import { describe, expect, test } from "bun:test";
import * as fc from "fast-check";
import { fixedDepth, Proposer } from "../../src/engine/speculative/proposer.ts";
import { acceptanceWarning } from "../../src/model/drafters/acceptance.ts";
import { MIN_MATCH, PromptLookup } from "../../src/model/drafters/lookup.ts";
import { Random } from "../../src/util/random.ts";
import { text } from "../support/engine.ts";

function guess(tokens, most) {
  const lookup = new PromptLookup();
  lookup.append(tokens);
  return lookup.guess(most);
}

describe("prompt lookup", () => {
  test("a long enough repeat goes on as the original did, and a shorter one gives nothing", () => {
    const property = fc.property(
      fc.nat(),
      fc.nat(50),
      fc.integer({ min: 1, max: 30 }),
      (seed, from, length) => {
        const source = text(seed, 100);
        const wanted = length >= MIN_MATCH ? source.slice(from + length, from + length + 5) : [];
        expect(guess([...source, -1, ...source.slice(from, from + length)], 5)).toEqual(wanted);
      },
    );
    fc.assert(property, { seed: 1 });
  });

  test("equal matches are followed while they agree, and a longer match outranks them", () => {
    const phrase = text(1, MIN_MATCH);
    const twice = [-1, ...phrase, 1, 2, 3, -2, ...phrase, 1, 2, 4];
    expect(guess([...twice, -3, ...phrase], 3)).toEqual([1, 2]);
    expect(guess([...twice, -1, ...phrase], 3)).toEqual([1, 2, 3]);
  });

  test("a short period is continued past the end of the text", () => {
    expect(guess([7, 8, 9, 7, 8, 9, 7, 8, 9, 7, 8, 9], 7)).toEqual([7, 8, 9, 7, 8, 9, 7]);
  });

  test("it takes over a round within the depth, and hands back when the text departs", () => {
    const source = text(2, 40);
    const lookup = new PromptLookup([...source, ...source.slice(0, 10)]);
    const next = (room) => fixedDepth(4).propose([lookup], (depth) => Math.min(depth, room))[0];
    expect(next(3)).toBe(3);
    expect(next(99)).toEqual(source.slice(10, 14));
    lookup.append([source[10], -1]);
    expect(next(99)).toBe(4);
  });
});

describe("adaptive depth, on a simulated clock", () => {
  /** Tokens for each unit of time. A depth's first round also pays for recording. */
  function simulate(policy, chance, cost, tokens = 3000) {
    const random = new Random(1);
    const recorded = new Set();
    let [emitted, time] = [0, 0];
    while (emitted < tokens) {
      const [depth] = policy.propose([{ length: 1, guess: () => [] }], (wanted) => wanted);
      let accepted = 0;
      while (accepted < depth && random.uniform() < chance) accepted++;
      const took = cost(depth) + (recorded.has(depth) ? 0 : 4);
      recorded.add(depth);
      policy.learn([{ drafts: new Array(depth), accepted }], took);
      emitted += accepted + 1;
      time += took;
    }
    return emitted / time;
  }

  const COSTS = {
    "a block drafter on a GPU": (depth) => (depth === 0 ? 1 : 1.45 + 0.03 * depth),
    "a stepping drafter on a GPU": (depth) => 1 + 0.11 * depth,
    "a CPU": (depth) => 1 + 0.45 * depth,
  };

  for (const [name, cost] of Object.entries(COSTS)) {
    test.each([0, 0.2, 0.5, 0.7, 0.95])(`${name}, with a chance of %d`, (chance) => {
      const fixed = [0, 1, 2, 3, 5, 7, 11, 15].map((depth) => simulate(fixedDepth(depth), chance, cost));
      const adaptive = simulate(new Proposer({ depth: "auto", maxDepth: 16 }), chance, cost);
      expect(adaptive).toBeGreaterThan(0.97 * fixed[0]);
      expect(adaptive).toBeGreaterThan(0.85 * Math.max(...fixed));
    });
  }

  test("drafting resumes when the text becomes easy", () => {
    const policy = new Proposer({ depth: "auto", maxDepth: 7 });
    const cost = COSTS["a block drafter on a GPU"];
    simulate(policy, 0, cost);
    expect(simulate(policy, 0.9, cost)).toBeGreaterThan(2);
  });
});

test("acceptance near zero is warned of, with a cause, once there is enough evidence", () => {
  expect(acceptanceWarning("mtp", 100, 2)).toContain("norms");
  expect(acceptanceWarning("dflash", 100, 0)).toContain("F16");
  expect(acceptanceWarning("mtp", 100, 60)).toBeUndefined();
  expect(acceptanceWarning("mtp", 3, 0)).toBeUndefined();
});
