import { EngineError, messageOf } from "../../util/errors.ts";
import { answerGrammar, callGrammar } from "./grammars.ts";
import { byteEngine, type Llguidance, workedMs } from "./llguidance.ts";
import { Schema } from "./schema.ts";
import type { Grammar, SchemaJob, SchemaResult } from "./schema-threads.ts";
import type { AnswerSpec, CallSpec } from "./specs.ts";
import { unusable } from "./unusable.ts";

let engine: Llguidance | undefined;

export async function answerJob(job: SchemaJob): Promise<SchemaResult> {
  try {
    return { value: "text" in job ? faultOf(job.spec, job.text) : await compile(job.spec) };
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
  if (!engine || engine.broken) engine = await byteEngine();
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

function faultOf({ form, schema }: AnswerSpec, text: string): string | undefined {
  let value: unknown = text;
  try {
    if (form === "json") value = JSON.parse(text);
  } catch {
    return "the syntax of JSON";
  }
  return new Schema(schema).faultOf(value);
}
