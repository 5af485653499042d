// The start of a call, as far as the tool's name. Besides the two formats, these slips are read:
//
//   <function=NAME>{"KEY": VALUE}                 JSON for the arguments
//   <parameter=NAME>                              the wrong tag
//   <function><parameter=name>NAME</parameter>    the name as the first parameter

import { afterGap, type Found, MAYBE, matchAt, nextTag, type Tag } from "./call-tags.ts";

export interface Head {
  /** Undefined if it is still to come, inside the JSON. */
  readonly name: string | undefined;
  readonly json: boolean;
  readonly end: number;
}

type Declared = Pick<ReadonlySet<string>, "has">;

/** Words that stand where a tool's name should. */
const PLACEHOLDER = /^(name|function|tool|call|(function|tool)_(name|call))$/;
const NAMELESS = "<function>";
const WORD = /\s{0,32}([^<\s]{0,256})\s{0,32}/y;

/** Models that were trained on OpenAI's prompts put `functions.` before a name. */
export function declaredName(name: string, tools: Declared): string | undefined {
  return [name, name.replace(/^functions\./, "")].find((each) => tools.has(each));
}

/** `from` is after the call's opening token, if it has one. */
export function headAt(text: string, from: number, tools: Declared): Found<Head> {
  const at = afterGap(text, from);
  if (text[at] === "{") return { name: undefined, json: true, end: at };
  const start = text.slice(at, at + NAMELESS.length);
  if (NAMELESS.startsWith(start))
    return start === NAMELESS ? nameAsParameter(text, at + start.length, tools) : MAYBE;
  const tag = nextTag(text, at);
  if (typeof tag !== "object") return tag;
  const name = declaredName(tag.name, tools);
  if (tag.kind === "parameter") return name ? before(text, tag, name) : nameAsParameter(text, at, tools);
  if (tag.kind !== "function") return undefined;
  const inner = !name && PLACEHOLDER.test(tag.name) ? nameAsParameter(text, tag.end, tools) : undefined;
  return inner ?? before(text, tag, name ?? tag.name);
}

function nameAsParameter(text: string, at: number, tools: Declared): Found<Head> {
  const tag = nextTag(text, at);
  if (typeof tag !== "object") return tag;
  if (tag.kind !== "parameter" || !PLACEHOLDER.test(tag.name)) return undefined;
  const [whole = "", word = ""] = matchAt(WORD, text, tag.end) ?? [];
  const closer = nextTag(text, tag.end + whole.length);
  if (typeof closer !== "object") return closer;
  const name = declaredName(word, tools);
  return name && closer.kind === "closer" ? before(text, closer, name) : undefined;
}

/** A tag that prose follows is only being mentioned. */
function before(text: string, { end }: Tag, name: string): Found<Head> {
  const at = afterGap(text, end);
  if (text[at] === "{") return { name, json: true, end: at };
  const next = nextTag(text, end);
  if (typeof next !== "object") return next;
  return ["parameter", "closer", "close", "end", "cut"].includes(next.kind)
    ? { name, json: false, end }
    : undefined;
}
