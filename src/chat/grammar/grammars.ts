// The grammar of a whole answer, or of one tool call.

import type { CallFormat } from "../rules.ts";
import { either, Lark, literal } from "./lark.ts";
import { Schema, type Subschema } from "./schema.ts";
import { shapesOf, typesOf, withImpliedType } from "./shapes.ts";
import { type AnswerSpec, type CallSpec, LARK_KEYWORD } from "./specs.ts";
import { Strings } from "./strings.ts";
import { unusable } from "./unusable.ts";
import { type Notation, Values } from "./values.ts";

/** The reader trims an undeclared key of spaces and quotes, and takes none that is longer. */
const KEY = String.raw`/[^<>\s"']{1,128}/`;
const VALUE_END = "</parameter>\n";

export function answerGrammar({ form, schema: json }: AnswerSpec): string {
  const [lark, schema] = [new Lark(), new Schema(json)];
  const values = new Values(lark, schema, true);
  const bare = new Strings(lark, false);
  const shapes = shapesOf(schema, [schema.root]).map(withImpliedType);
  const start =
    form === "json" ? values.anyOf(shapes) : either(shapes.map((shape) => values.stringsOf(shape, bare)));
  if (!start) throw unusable("No answer fits it.");
  return lark.text(start);
}

/** From the end of a call's opening to the end of the call. */
export function callGrammar({ form, tools }: CallSpec): string {
  const lark = new Lark();
  const calls = tools.map(({ name, schema }) => {
    const head = literal(form === "xml" ? `=${name}>` : `": ${JSON.stringify(name)},`);
    if (schema === undefined) return head;
    try {
      const values = argumentsRule(lark, new Schema(schema), form);
      return form === "xml"
        ? `${head} ${values} "\\n</tool_call>"`
        : `${head} ${literal(' "arguments": ')} ${values} "}\\n</tool_call>"`;
    } catch (error) {
      if (error instanceof Error) error.message = `The tool ${name}: ${error.message}`;
      throw error;
    }
  });
  return lark.text(calls.join(" | "));
}

function argumentsRule(lark: Lark, schema: Schema, form: CallFormat): string {
  const values = new Values(lark, schema, false);
  const notation = form === "xml" ? xmlNotation(lark, schema, values) : undefined;
  // A tool that lists its arguments has no use for others, unless its schema says what they may be.
  const shapes = shapesOf(schema, [schema.root]).map((shape) =>
    shape.some((node) => node.properties) ? [...shape, { unevaluatedProperties: false }] : shape,
  );
  const body = either(
    shapes.map((shape) => typesOf(shape).includes("object") && values.object(shape, notation)),
  );
  if (!body) throw unusable("No arguments fit it.");
  return lark.rule(body);
}

/** `<parameter=KEY>`, then a string as bare text or any other value as JSON. */
function xmlNotation(lark: Lark, schema: Schema, values: Values): Notation {
  const bare = new Strings(lark, false);
  const [end, inlineEnd] = [`\n${VALUE_END}`, VALUE_END].map(literal);
  const parameter = literal("<parameter=");
  const holdsEnd = lark.terminal(`${bare.any} ${literal(VALUE_END)} ${bare.any}`);
  const endsLine = lark.terminal(`${bare.any} "\\n"`);
  const endsTag = lark.terminal(`${bare.any} ${literal(VALUE_END.trimEnd())}`);
  return {
    marks: { open: literal("\n"), lead: parameter, comma: parameter, close: literal("</function>") },
    keys: bare,
    member(key: string, subschemas: readonly Subschema[]) {
      const shapes = shapesOf(schema, subschemas).map(withImpliedType);
      const text = either(shapes.map((shape) => values.stringsOf(shape, bare)));
      const json = either(shapes.map((shape) => values.otherThanStrings(shape)));
      // The lexer never backs up, so bare text and its closing tag are one terminal. Models sometimes leave out
      // the newline before the tag.
      const own = shapes.flat().find((node) => typeof node[LARK_KEYWORD] === "string")?.[LARK_KEYWORD];
      const value = own
        ? `${lark.rule(`%lark {\n${own}\n}`)} ${end}`
        : either([
            text && lark.terminal(`((${text}) & ~${holdsEnd} & ~${endsTag}) ${end}`),
            text && lark.terminal(`((${text}) & ~${holdsEnd} & ~${endsLine}) ${inlineEnd}`),
            json && `${lark.rule(json)} (${end} | ${inlineEnd})`,
          ]);
      const name = key.startsWith('"') ? key : `${key} & ${KEY}`;
      return value && `${lark.terminal(`(${name}) ">\\n"`)} ${lark.rule(value)}`;
    },
  };
}
