import { describe, expect, test } from "bun:test";
import * as fc from "fast-check";
import { KV_BLOCK } from "../../src/graph/ops.ts";
import { EngineError, PromptTooLong } from "../../src/util/errors.ts";
import { drain, encoderOf, expectNoLeak, run, submit } from "../support/jobs.ts";
import { DEVICES, toyEncoder, toyReply, toyScheduler, toyText } from "../support/toy-engine.ts";

const job = (seed, length, maxTokens) => ({ prompt: toyText(seed, length), maxTokens });

function stepUntil(scheduler, done) {
  while (!done()) expect(scheduler.step()).toBe(true);
}

describe("submitting", () => {
  const image = { start: 1, rows: 2, columns: 2, digest: "a" };
  test.each([
    ["an empty prompt", { prompt: [] }, /no tokens/],
    ["a token past the vocabulary", { prompt: [1, 64] }, /64 at position 1/],
    ["no room for a reply", { maxTokens: 0 }, /1 or more/],
    ["a bad temperature", { sampling: { temperature: -1 } }, /temperature/],
    ["too many logprobs", { logprobs: 65 }, /0 to 64/],
    ["an image past the prompt", { images: [{ ...image, start: 7 }] }, /cannot start at token 7/],
    ["overlapping images", { images: [image, { ...image, start: 4 }] }, /cannot start at token 4/],
    ["an image without a tower", { images: [image] }, /cannot read images/],
  ])("%s is refused at once", (_, change, message) => {
    const { scheduler } = toyScheduler({}, { images: undefined });
    expect(() => submit(scheduler, { ...job(1, 10, 5), ...change })).toThrow(message);
    expect(scheduler.step()).toBe(false);
  });

  test("the context is what the KV budget holds, and the reply is cut to it", () => {
    const { scheduler } = toyScheduler({ blocks: 2, chance: 0.9 }, { entries: 4, depth: 7 });
    expect(scheduler.context).toBe(128);
    expect(() => submit(scheduler, job(1, 128, 1))).toThrow(new PromptTooLong(128, 128));
    for (const length of [100, 127, 127]) {
      const { tokens, outcome } = run(scheduler, job(1, length, Infinity));
      expect({ tokens, outcome }).toEqual({
        tokens: toyReply(job(1, length, 128 - length)),
        outcome: "length",
      });
    }
  });

  test("a full queue is busy, and a cancel frees a place and a slot at once", () => {
    const { scheduler } = toyScheduler({ slots: 2 }, { maxQueue: 1 });
    const [first, , waiting] = [1, 2, 3].map((seed) => submit(scheduler, job(seed, 10, 500)));
    stepUntil(scheduler, () => first.tokens.length > 0);
    expect(() => submit(scheduler, job(4, 10, 5))).toThrow(expect.objectContaining({ code: "busy" }));
    first.cancel();
    expect(first.outcome).toBe("cancelled");
    expect(scheduler.load()).toMatchObject({ running: 1, queued: 1 });
    waiting.cancel();
    first.cancel();
    expect([first.ends, waiting.ends, waiting.cached]).toEqual([1, 1, undefined]);
    expect(run(scheduler, job(4, 10, 5)).tokens).toEqual(toyReply(job(4, 10, 5)));
  });
});

describe.each(Object.keys(DEVICES))("sharing a simulated %s", (name) => {
  const device = DEVICES[name];

  test.each([undefined, 0.1, 0.8])(
    "the total never falls as streams are added, with a draft chance of %p",
    (chance) => {
      const rates = [1, 2, 3, 4, 6, 8].map((streams) => {
        const { scheduler, now } = toyScheduler({ device, chance });
        for (let i = 0; i < streams; i++) submit(scheduler, job(i, 4, 400));
        drain(scheduler);
        return (400 * streams) / now();
      });
      expect(rates).toEqual(rates.toSorted((a, b) => a - b));
      const right = chance ?? 0;
      const ideal = (depth) =>
        (8 * (1 - right ** (depth + 1))) / (1 - right) / device.cost("decode", 8 * (depth + 1), depth);
      expect(rates[5]).toBeGreaterThan(0.88 * Math.max(...[0, 1, 2, 3, 5, 7].map(ideal)));
    },
  );

  test("others keep flowing during a long prefill, which is not starved, and a short prompt overtakes it", () => {
    const { scheduler, now } = toyScheduler({ device });
    const length = name === "gpu" ? 12_000 : 1000;
    const times = [];
    const story = submit(scheduler, job(1, 5, 5000), { take: () => times.push(now()) && "go" });
    stepUntil(scheduler, () => story.tokens.length > 5);
    const began = now();
    const long = submit(scheduler, job(2, length, 1));
    for (let i = 0; i < 20; i++) scheduler.step();
    const short = submit(scheduler, job(3, 20, 3));
    stepUntil(scheduler, () => short.outcome);
    expect(story.outcome).toBeUndefined();
    expect(long.tokens).toEqual([]);
    stepUntil(scheduler, () => long.outcome);
    const longestGap = Math.max(...times.slice(1).map((time, i) => time - times[i]));
    expect(longestGap).toBeLessThan(name === "gpu" ? 80 : 2000);
    expect(now() - began).toBeLessThan(1.6 * device.cost("prefill", length, 0));
  });
});

test("others keep flowing while an image is encoded, and a cancel ends that at once", () => {
  let encoded = 0;
  const images = {
    *encodeInSteps(image, budget) {
      for (let left = 1e12; left > 0; ) {
        const work = Math.min(budget(), left);
        [toy.clock, encoded, left] = [toy.clock + work / 1e9, encoded + work, left - work];
        yield work;
      }
      return toyEncoder.encode(image);
    },
  };
  const toy = toyScheduler({}, { images });
  const { scheduler, now } = toy;
  const times = [];
  const story = submit(scheduler, job(1, 5, 5000), { take: () => times.push(now()) && "go" });
  stepUntil(scheduler, () => story.tokens.length > 5);
  const withImage = { ...job(2, 50, 3), images: [{ start: 3, rows: 2, columns: 3, digest: "a" }] };
  const [first, second] = [1, 2].map(() => submit(scheduler, withImage));
  stepUntil(scheduler, () => encoded > 1.5e12);
  expect(first.tokens).toEqual(toyReply(withImage));
  expect(Math.max(...times.slice(1).map((time, i) => time - times[i]))).toBeLessThan(80);
  second.cancel();
  const before = encoded;
  drain(scheduler);
  expect(encoded).toBe(before);
});

test("drafts shorten so that a pass has at most 64 rows", () => {
  const { scheduler, passes } = toyScheduler({ slots: 20, chance: 0.9 }, { depth: 7 });
  const jobs = Array.from({ length: 20 }, (_, i) => job(i, 3, 200));
  const seen = jobs.map((each) => submit(scheduler, each));
  drain(scheduler);
  expect(seen.map(({ tokens }) => tokens)).toEqual(jobs.map((each) => toyReply(each)));
  const depthsAt = (count) =>
    new Set(passes.filter(({ streams }) => streams === count).map(({ depth }) => depth));
  expect([depthsAt(8), depthsAt(20)]).toEqual([new Set([7]), new Set([2])]);
});

test("lookup drafts for a batch, and counts only real guesses", () => {
  const tokensOf = (lookup) => {
    const { scheduler, passes } = toyScheduler({}, { lookup });
    const seen = [1, 2].map((seed) => submit(scheduler, job(seed, 3, 600)));
    drain(scheduler);
    return { seen, passes };
  };
  const [plain, looked] = [false, true].map(tokensOf);
  expect(looked.seen.map(({ tokens }) => tokens)).toEqual(plain.seen.map(({ tokens }) => tokens));
  expect(looked.passes.length).toBeLessThan(0.9 * plain.passes.length);
  const rows = looked.passes.reduce(
    (sum, pass) => sum + (pass.phase === "decode" ? pass.rows - pass.streams : 0),
    0,
  );
  const [a, b] = looked.seen.map(({ counts }) => counts);
  expect(a.accepted).toBeGreaterThan(50);
  expect(a.drafted + b.drafted).toBeLessThan(rows);
});

test("after a warm-up, ordinary traffic records no program, and the pool stays where it is", () => {
  const toy = toyScheduler({ chance: 0.7, blocks: 200 }, { entries: 8, lookup: true });
  toy.scheduler.warmUp();
  const [recorded, { pool }] = [toy.recordings, toy.engine.kv.cache(1)];
  expect(recorded).toBeLessThanOrEqual(96);
  expect(toy.passes).toEqual([]);
  for (let i = 0; i < 20; i++)
    submit(toy.scheduler, { ...job(i, 1 + 97 * i, 20 * i + 1), sampling: i % 2 ? {} : undefined });
  drain(toy.scheduler);
  expect(toy.recordings).toBe(recorded);
  expect(toy.engine.kv.cache(1).pool).toBe(pool);
});

describe("failures", () => {
  const good = job(1, 70, 150);

  test.each(["begin", "allows", "allowed", "take", "end"])(
    "a guide whose %s throws fails alone",
    (method) => {
      const toy = toyScheduler({ chance: 0.8 }, { entries: 4 });
      const error = new Error("broken");
      const outcomes = [];
      const guide = { begin: () => {}, allows: () => method !== "allowed", take: () => "go", end: () => {} };
      guide[method] = () => {
        throw error;
      };
      const other = submit(toy.scheduler, good);
      toy.scheduler.submit(job(2, 5, 20), {
        ...guide,
        end: (outcome) => outcomes.push(outcome) && guide.end(),
      });
      drain(toy.scheduler);
      expect(outcomes).toEqual([method === "end" ? "length" : error]);
      expect(other.tokens).toEqual(toyReply(good));
      expectNoLeak(toy);
    },
  );

  test("a constraint that allows nothing, and a forced token that does not exist, fail their job", () => {
    const { scheduler } = toyScheduler();
    expect(() => run(scheduler, good, { allows: (_, at) => at < 3 })).toThrow("allows no next token");
    expect(() => run(scheduler, good, { take: () => [999] })).toThrow("outside the vocabulary");
  });

  test("a guide may cancel itself and others in the middle of a round, and submit from its end", () => {
    const toy = toyScheduler({ chance: 1 }, { entries: 4, depth: 5 });
    const take = (_, at) => {
      if (at === 20) for (const { cancel } of [first, second]) cancel();
      return "go";
    };
    const [first, second] = [submit(toy.scheduler, good, { take }), submit(toy.scheduler, job(2, 5, 500))];
    const later = [];
    toy.scheduler.submit(job(3, 5, 1), {
      begin() {},
      allows: () => true,
      take: () => "go",
      end: () => later.push(submit(toy.scheduler, good)),
    });
    drain(toy.scheduler);
    expect([first.outcome, second.outcome, first.tokens.length]).toEqual(["cancelled", "cancelled", 21]);
    expect(later[0].tokens).toEqual(toyReply(good));
    expectNoLeak(toy);
  });

  test("when KV runs short the youngest gives way, and no reply is lost", () => {
    const toy = toyScheduler({ blocks: 8, chance: 0.7 }, { entries: 3 });
    const jobs = [1, 2, 3, 4].map((seed) => job(seed, 60, 300));
    const seen = jobs.map((each) => submit(toy.scheduler, each));
    stepUntil(toy.scheduler, () => toy.scheduler.load().running === 4);
    stepUntil(toy.scheduler, () => toy.scheduler.load().queued > 0);
    drain(toy.scheduler);
    expect(seen.map(({ tokens }) => tokens)).toEqual(jobs.map((each) => toyReply(each)));
    expectNoLeak(toy);
  });

  test("without working memory for wide passes, chunks, drafts and batches shrink, and no reply is lost", () => {
    const toy = toyScheduler({ chance: 0.9 }, { entries: 4, lookup: true });
    toy.refuses = ({ phase, rowCount }) => rowCount > (phase === "decode" ? 2 : 64);
    const jobs = [job(1, 9, 40), job(2, 900, 40), job(3, 9, 40), job(4, 9, 40), job(5, 9, 40)];
    const seen = jobs.map((each) => submit(toy.scheduler, each));
    drain(toy.scheduler);
    expect(seen.map(({ tokens }) => tokens)).toEqual(jobs.map((each) => toyReply(each)));
    expectNoLeak(toy);
  });

  test("with no working memory at all a job fails, and the next one runs when there is some", () => {
    const toy = toyScheduler({}, { entries: 4 });
    toy.refuses = () => true;
    expect(() => run(toy.scheduler, good)).toThrow("The toy device is full.");
    toy.refuses = () => false;
    expect(run(toy.scheduler, good).tokens).toEqual(toyReply(good));
    expectNoLeak(toy);
  });

  test("a pool that cannot grow takes memory from the cache, and then fails the job that outgrows it", () => {
    const toy = toyScheduler({}, { entries: 8 });
    for (const seed of [1, 2, 3, 4]) run(toy.scheduler, job(seed, 20, 3));
    toy.memoryLimit = toy.scheduler.load().deviceBytes;
    expect(run(toy.scheduler, job(5, 4 * KV_BLOCK, 3)).tokens).toEqual(toyReply(job(5, 4 * KV_BLOCK, 3)));
    expect(() => run(toy.scheduler, job(6, 40 * KV_BLOCK, 3))).toThrow("no memory for a context of 2560");
    expect(run(toy.scheduler, good).tokens).toEqual(toyReply(good));
  });

  test("a pool that cannot double grows by what is needed, and gives back what a forward then lacks", () => {
    const growing = job(1, 8 * KV_BLOCK - 2, 20);
    const start = () => {
      const toy = toyScheduler({ chance: 0.8, context: 8 * KV_BLOCK });
      return { toy, block: toy.engine.kv.allocatedBytes / 8, empty: toy.scheduler.load().deviceBytes };
    };
    // Each of the two layers moves alone, so nine blocks need five and a half to spare, and sixteen need twelve.
    for (const spare of [5.5, 8, 11]) {
      const { toy, block, empty } = start();
      toy.memoryLimit = empty + spare * block;
      expect(run(toy.scheduler, growing).tokens).toEqual(toyReply(growing));
    }
    const { toy, block, empty } = start();
    toy.refuses = () => toy.scheduler.load().deviceBytes > empty + 2 * block;
    expect(run(toy.scheduler, growing).tokens).toEqual(toyReply(growing));
  });

  test("a tower that does not load fails the job with the image, and is tried again for the next", () => {
    let tries = 0;
    const images = encoderOf((image) => {
      if (tries++ === 0) throw new EngineError("io_failure", "No tower.");
      return toyEncoder.encode(image);
    });
    const { scheduler } = toyScheduler({}, { images });
    const withImage = { ...good, images: [{ start: 3, rows: 2, columns: 3, digest: "a" }] };
    expect(() => run(scheduler, withImage)).toThrow("No tower.");
    for (const _ of [1, 2]) expect(run(scheduler, withImage).tokens).toEqual(toyReply(withImage));
  });
});

test("any mix of jobs, guides, cancels and budgets gives each job its serial reply, and leaks nothing", () => {
  const maybe = (most) => fc.option(fc.nat(most), { nil: undefined, freq: 2 });
  const planned = fc.record({
    steps: fc.nat(30),
    follows: maybe(20),
    keeps: maybe(300),
    seed: fc.nat(2),
    added: fc.oneof(fc.integer({ min: 1, max: 150 }), fc.constantFrom(63, 64, 65, 128)),
    branchPoints: fc.array(fc.nat(200), { maxLength: 5 }),
    digest: maybe(1),
    maxTokens: fc.integer({ min: 1, max: 150 }),
    stopAt: maybe(100),
    forceAt: maybe(40),
    refuses: maybe(5),
    cancels: fc.option(fc.nat(20), { nil: undefined, freq: 2 }),
  });
  const setup = fc.record({
    device: fc.constantFrom(...Object.values(DEVICES)),
    slots: fc.integer({ min: 1, max: 5 }),
    blocks: fc.integer({ min: 5, max: 16 }),
    chance: fc.constantFrom(undefined, 0.5, 0.95),
    depth: fc.constantFrom("auto", 0, 3, 7),
    lookup: fc.boolean(),
    entries: fc.nat(8),
    widest: fc.constantFrom(64, 64, 3),
  });
  const property = fc.property(
    setup,
    fc.array(planned, { minLength: 1, maxLength: 14, size: "max" }),
    (given, plans) => {
      const { depth, lookup, entries, widest, ...engineOptions } = given;
      const toy = toyScheduler(engineOptions, { depth, lookup, entries });
      toy.refuses = ({ phase, rowCount }) => phase === "decode" && rowCount > widest;
      const { scheduler } = toy;
      const made = [];
      for (const plan of plans) {
        const earlier = made[plan.follows % made.length];
        const kept = earlier ? [...earlier.job.prompt, ...earlier.seen.tokens].slice(0, plan.keeps) : [];
        const prompt = [...kept, ...toyText(plan.seed, plan.added)].slice(0, scheduler.context - 1);
        const images =
          plan.digest === undefined || prompt.length < 70
            ? []
            : [{ start: 58, rows: 3, columns: 4, digest: `${plan.digest}` }];
        const maxTokens = Math.min(plan.maxTokens, scheduler.context - prompt.length);
        const job = { prompt, images, maxTokens, branchPoints: plan.branchPoints };
        const rules = {
          allows: (token) => token % 6 !== plan.refuses,
          take: (_, at) => (at === plan.stopAt ? "stop" : at === plan.forceAt ? toyText(at, 1 + at) : "go"),
        };
        made.push({
          job,
          rules,
          seen: submit(scheduler, job, { ...rules, delay: (at) => (at + plan.seed) % 4 }),
        });
        for (let i = 0; i < plan.steps; i++) scheduler.step();
        made[plan.cancels]?.seen.cancel();
        expect(scheduler.load().cacheEntries).toBeLessThanOrEqual(entries);
      }
      drain(scheduler);
      for (const { job, rules, seen } of made) {
        const reply = toyReply(job, rules);
        expect(["stopped", "length", "cancelled"]).toContain(seen.outcome);
        expect(seen.tokens).toEqual(
          seen.outcome === "cancelled" ? reply.slice(0, seen.tokens.length) : reply,
        );
        expect([seen.ends, seen.counts.generated]).toEqual([1, Math.min(seen.tokens.length, job.maxTokens)]);
      }
      expectNoLeak(toy);
    },
  );
  fc.assert(property, { seed: 1, numRuns: 100 });
});
