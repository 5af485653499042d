import { EngineError, messageOf } from "../../util/errors.ts";
import { answerGrammar, callGrammar } from "./grammars.ts";
import { byteEngine, type Llguidance, workedMs } from "./llguidance.ts";
import { Schema } from "./schema.ts";
import type { Grammar, SchemaJob, SchemaResult } from "./schema-threads.ts";
import { type AnswerSpec, type CallSpec, LARK_KEYWORD } from "./specs.ts";
import { unusable } from "./unusable.ts";

let loaded: Llguidance | undefined;

async function workingEngine(): Promise<Llguidance> {
  if (!loaded || loaded.broken) loaded = await byteEngine();
  return loaded;
}

export async function answerJob(job: SchemaJob): Promise<SchemaResult> {
  try {
    return { value: "text" in job ? await faultOf(job.spec, job.text) : await compile(job.spec) };
  } catch (error) {
    return {
      refusal: (error instanceof EngineError ? error : unusable(`${messageOf(error).replace(/\.$/, "")}.`))
        .message,
    };
  }
}

/** The grammar is tried here, so that a bad one is refused before the reply begins, and a slow one is known. */
async function compile(spec: AnswerSpec | CallSpec): Promise<Grammar> {
  const lark = "tools" in spec ? callGrammar(spec) : answerGrammar(spec);
  const engine = await workingEngine();
  for (const { schema } of "tools" in spec ? spec.tools : [])
    for (const [, own] of schema ? larkArguments(new Schema(schema)) : []) matches(engine, own, "");
  const start = workedMs();
  const matcher = engine.open(lark);
  const compileMs = workedMs() - start;
  try {
    engine.mask(matcher);
    const begun = "tools" in spec ? [] : [...Buffer.from(spec.begun ?? "")];
    if (engine.validate(matcher, begun) === begun.length) return { lark, compileMs };
  } finally {
    if (!engine.broken) engine.free(matcher);
  }
  throw new EngineError(
    "bad_request",
    "The text to continue does not begin an answer that fits the schema or pattern. Change one of the two.",
  );
}

async function faultOf({ form, schema: json }: AnswerSpec, text: string): Promise<string | undefined> {
  let value: unknown = text;
  try {
    if (form === "json") value = JSON.parse(text);
  } catch {
    return "the syntax of JSON";
  }
  const schema = new Schema(json);
  for (const [name, lark] of larkArguments(schema)) {
    const given = Object(value)[name];
    if (typeof given === "string" && !matches(await workingEngine(), lark, given))
      return `the grammar of ${name}`;
  }
  return schema.faultOf(value);
}

function larkArguments({ root }: Schema): [name: string, lark: string][] {
  return Object.entries(root.properties ?? {}).flatMap(([name, node]) => {
    const lark = Object(node)[LARK_KEYWORD];
    return typeof lark === "string" ? [[name, lark]] : [];
  });
}

/** It throws if the grammar is malformed. */
function matches(engine: Llguidance, lark: string, text: string): boolean {
  const matcher = engine.open(lark);
  try {
    const tokens = [...Buffer.from(text), engine.end];
    return engine.validate(matcher, tokens) === tokens.length;
  } finally {
    if (!engine.broken) engine.free(matcher);
  }
}
