import { EngineError } from "../../util/errors.ts";
import type { Rules } from "../rules.ts";
import type { ModelRequest, ReplyEvent } from "../types.ts";
import { faultIn } from "./schema-threads.ts";
import { type AnswerSpec, answerSpec, heldTools } from "./specs.ts";

type Events = AsyncIterable<readonly ReplyEvent[]>;

/**
 * A grammar cannot hold an answer to every keyword, nor keep a stop string from cutting it. So no `callEnd` or
 * `finish` passes here until what it completes has been validated against the caller's schema.
 */
export function validated(events: Events, request: ModelRequest, rules: Rules): Events {
  return rules.answerGrammar || rules.callGrammar
    ? checking(events, request, rules.answerGrammar?.begun)
    : events;
}

async function* checking(events: Events, request: ModelRequest, begun = ""): Events {
  const answer = answerSpec(request);
  const schemas = new Map(heldTools(request)?.map(({ name, schema }) => [name, schema]));
  let text = begun;
  let call: { name: string; json: string } | undefined;

  /** What `event` completes, if that has a schema. */
  function completed(event: ReplyEvent): [subject: string, text: string, spec: AnswerSpec] | undefined {
    if (event.type === "text") text += event.text;
    if (event.type === "call") call = { name: event.name, json: "" };
    if (event.type === "arguments" && call) call.json += event.json;
    if (event.type === "callEnd" && call) {
      const schema = schemas.get(call.name);
      if (schema) return [`The model's call to ${call.name}`, call.json, { form: "json", schema }];
    }
    if (event.type !== "finish" || event.reason === "length" || call || !answer) return undefined;
    return [
      event.reason === "stop" ? "A stop string cut the answer, so that it" : "The model's answer",
      text,
      answer,
    ];
  }

  for await (const batch of events) {
    for (const [i, event] of batch.entries()) {
      const whole = completed(event);
      const fault = whole && (await faultIn(whole[1], whole[2]));
      if (!fault) continue;
      if (i > 0) yield batch.slice(0, i);
      throw new EngineError(
        "invalid_answer",
        `${whole[0]} breaks ${fault}, which cannot be enforced token by token. Ask again, or loosen the request.`,
      );
    }
    yield batch;
  }
}
