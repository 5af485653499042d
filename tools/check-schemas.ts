// Holds the grammars and the validator to labelled instances, in the files of JSONSchemaBench's maskbench/data.

import { readdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { answerGrammar } from "../src/chat/grammar/grammars.ts";
import { byteEngine, type Llguidance, workedMs } from "../src/chat/grammar/llguidance.ts";
import { Schema } from "../src/chat/grammar/schema.ts";
import { isObject, LIMITS } from "../src/chat/request.ts";
import { messageOf } from "../src/util/errors.ts";
import { toolArguments } from "./native/arguments.ts";

interface Case {
  readonly schema: unknown;
  readonly tests?: readonly { readonly valid: boolean; readonly data: unknown }[];
}

const { folder } = await toolArguments("Holds the grammars to labelled instances.", {
  folder: {
    type: "positional",
    required: true,
    description: "Each file there has a schema, and tests with data and valid",
  },
});

let engine: Llguidance = await byteEngine();
const counts = new Map<string, number>();
const times: number[] = [];

function count(what: string, detail?: string): void {
  counts.set(what, (counts.get(what) ?? 0) + 1);
  if (detail) console.error(`${what}: ${detail}`);
}

/** Whether the matcher takes `text` as the start of an answer, or as a `whole` one. */
function takes(matcher: number, text: string, whole = false): boolean {
  const tokens = [...Buffer.from(text), ...(whole ? [engine.end] : [])];
  return engine.validate(matcher, tokens) === tokens.length;
}

/** `before` and then `value`, with its keys in any order that the matcher takes. */
function reordered(matcher: number, before: string, value: unknown): string | undefined {
  const checked = (text: string): string | undefined => (takes(matcher, text) ? text : undefined);
  if (!isObject(value) && !Array.isArray(value)) return checked(before + JSON.stringify(value));
  const list = Array.isArray(value);
  const left = Object.entries(value);
  let text = before + (list ? "[" : "{");
  for (let comma = ""; left.length > 0; comma = ",") {
    let longer: string | undefined;
    const next = (list ? left.slice(0, 1) : left).findIndex(([key, item]) => {
      const head = checked(text + comma + (list ? "" : `${JSON.stringify(key)}:`));
      longer = head && reordered(matcher, head, item);
      return longer;
    });
    if (!longer) return undefined;
    text = longer;
    left.splice(next, 1);
  }
  return checked(text + (list ? "]" : "}"));
}

function check(name: string, { schema: given, tests = [] }: Case): void {
  const json = JSON.stringify(given);
  if (json.length > LIMITS.schemaLength) throw new Error(`It has ${json.length} characters.`);
  const start = workedMs();
  const matcher = engine.open(answerGrammar({ form: "json", schema: json }));
  times.push(workedMs() - start);
  const schema = new Schema(json);
  for (const [i, { valid, data }] of tests.entries()) {
    const written = takes(matcher, JSON.stringify(data), true);
    const fault = schema.faultOf(data);
    count(valid ? "Valid instances" : "Invalid instances");
    if (!valid && !fault)
      count("Invalid, and passed by validation", `${name} ${i}${written ? ", and by the grammar" : ""}`);
    if (!valid && written)
      count(fault ? "Invalid, and stopped by validation alone" : "Invalid, and a success");
    if (valid && fault) count("Valid, and barred", `${name} ${i}, by ${fault}`);
    else if (valid && !written && reordered(matcher, "", data)) count("Valid, in another order of keys");
    else if (valid && !written) count("Valid, and barred", `${name} ${i}`);
  }
  engine.free(matcher);
}

for (const name of readdirSync(folder).sort()) {
  count("Schemas");
  try {
    check(name, JSON.parse(readFileSync(join(folder, name), "utf8")));
  } catch (error) {
    count("Schemas refused", `${name}: ${messageOf(error)}`);
    if (engine.broken) engine = await byteEngine();
  }
}
for (const [what, total] of [...counts].sort()) console.log(`${what}: ${total}`);
times.sort((a, b) => a - b);
const at = (share: number): string => times[Math.floor(share * (times.length - 1))].toFixed(1);
console.log(`Processor ms to compile: median ${at(0.5)}, 99th percentile ${at(0.99)}, most ${at(1)}`);
