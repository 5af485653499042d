// Times constrained decoding against a step of 3.3 ms, with the valid instances of JSONSchemaBench's maskbench/data
// as the model's output. There is no model: a step is a sleep.

import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { answerGrammar } from "../../src/chat/grammar/grammars.ts";
import { Llguidance, wasmModule, workedMs } from "../../src/chat/grammar/llguidance.ts";
import { bytesOf } from "../../src/chat/grammar/matching.ts";
import { Prompter } from "../../src/chat/prompt/prompter.ts";
import { openTokenizer } from "../../src/chat/prompt/tokenizer.ts";
import { Replier } from "../../src/chat/replier.ts";
import { LIMITS } from "../../src/chat/request.ts";
import type { JsonObject } from "../../src/chat/types.ts";
import { Vocabulary } from "../../src/chat/vocabulary.ts";
import { type LogitsProcessor, NO_COUNTS } from "../../src/engine/request.ts";
import { toolArguments } from "../native/arguments.ts";

const STEP_MS = 3.3;
const MOST_TOKENS = 100;
/** It takes long to compile, and each of its tokens takes long to check. */
const HARD = {
  type: "object",
  properties: {
    text: { anyOf: Array.from({ length: 20 }, (_, i) => ({ pattern: `${i}.{3}`, maxLength: 500 })) },
    ...Object.fromEntries(Array.from({ length: 3000 }, (_, i) => [`p${i}`, { type: "integer", maximum: i }])),
  },
};

const { model, folder } = await toolArguments("Times constrained decoding.", {
  model: { type: "positional", required: true, description: "A folder with a tokenizer and a chat template" },
  folder: {
    type: "positional",
    required: true,
    description: "Each file there has a schema, and tests with data and valid",
  },
});
const tokenizer = openTokenizer(model);
const end = tokenizer.encode("<|im_end|>")[0];
const options = {
  vocab: Math.max(...tokenizer.markers.values()) + 1,
  stopTokens: [end],
  context: 2 ** 20,
  vision: false,
};
const prompter = new Prompter(model, options);
using replier = new Replier(tokenizer, options);

const tokensOf = (value: unknown): number[] => tokenizer.encode(JSON.stringify(value)).slice(0, MOST_TOKENS);

async function processorFor(schema: JsonObject): Promise<LogitsProcessor> {
  const { rules } = await prompter.prepare({ prompt: "?", schema });
  return replier.processorFor(rules, () => {});
}

/** Milliseconds until the processor has judged `token`. */
async function judged(processor: LogitsProcessor, token: number): Promise<number> {
  const start = performance.now();
  while (processor.allows(token) === undefined) await new Promise(setImmediate);
  return performance.now() - start;
}

/** The time that each token adds to its step. */
async function follow(schema: JsonObject, value: unknown, beside = (): void => {}): Promise<number[]> {
  const processor = await processorFor(schema);
  const added: number[] = [];
  await judged(processor, end);
  for (const token of tokensOf(value)) {
    Bun.sleepSync(STEP_MS);
    const start = performance.now();
    beside();
    await judged(processor, token);
    if (!processor.allows(token)) break;
    processor.take({ token });
    added.push(performance.now() - start);
  }
  processor.end("cancelled", NO_COUNTS);
  return added;
}

function report(name: string, times: readonly number[]): void {
  const sorted = times.toSorted((a, b) => a - b);
  const at = (share: number): string => sorted[Math.floor(share * (sorted.length - 1))].toFixed(2);
  const mean = times.reduce((sum, ms) => sum + ms) / times.length;
  console.log(
    `${name}: ${times.length} tokens, ms added to each: median ${at(0.5)}, mean ${mean.toFixed(2)}, 99th percentile ` +
      `${at(0.99)}, most ${at(1)}. That keeps ${((100 * STEP_MS) / (STEP_MS + mean)).toFixed(1)}% of the rate.`,
  );
}

const began = performance.now();
await follow({ type: "null" }, null);
console.log(
  `The first constrained token, with ${options.vocab} in the vocabulary: ${Math.round(performance.now() - began)} ms`,
);

const cases = readdirSync(folder).flatMap((name): [JsonObject, unknown][] => {
  const { schema, tests = [] } = JSON.parse(readFileSync(join(folder, name), "utf8"));
  const valid = tests.find((test: { valid: boolean }) => test.valid);
  return valid && JSON.stringify(schema).length <= LIMITS.schemaLength ? [[schema, valid.data]] : [];
});

// The matcher's own work is timed on this thread, in processor time, which a busy machine does not stretch.
const { spellings } = new Vocabulary(tokenizer, options);
const engine = new Llguidance(await wasmModule(), bytesOf(spellings.join("\n")));
for (const masks of [false, true]) {
  const times = cases.flatMap(([schema, value]) => {
    const matcher = engine.open(answerGrammar({ form: "json", schema: JSON.stringify(schema) }));
    const worked: number[] = [];
    for (const token of tokensOf(value)) {
      const start = workedMs();
      if (masks) engine.mask(matcher);
      if (engine.validate(matcher, [token]) === 0) break;
      engine.consume(matcher, [token]);
      worked.push(workedMs() - start);
    }
    engine.free(matcher);
    return worked;
  });
  // The system counts it in ticks, so only the mean says anything.
  const mean = times.reduce((sum, ms) => sum + ms) / times.length;
  console.log(
    `Processor ms ${masks ? "for a mask before" : "to check"} each of ${times.length} tokens: ${mean.toFixed(3)}`,
  );
}

const waits: number[] = [];
for (const [schema, value] of cases) waits.push(...(await follow(schema, value)));
report("Clock time of checking each token from the engine's thread", waits);

let hard: LogitsProcessor | undefined;
const hardTokens = tokenizer.encode(JSON.stringify({ text: "and 12 more ".repeat(10) }));
processorFor(HARD).then(
  (processor) => {
    hard = processor;
  },
  (error) => {
    console.error(error);
    process.exit(1);
  },
);
const stepHard = (): void => {
  if (hard?.allows(end) === false) hard.take({ token: hardTokens.shift() as number });
  if (hardTokens.length === 0) hard = undefined;
};
const beside: number[] = [];
const hardBegan = performance.now();
while (hardTokens.length > 0)
  beside.push(...(await follow({ type: "array" }, Array(MOST_TOKENS).fill(1), stepHard)));
report(
  `Another constrained stream, in the ${Math.round(performance.now() - hardBegan)} ms that a hard schema takes`,
  beside,
);
