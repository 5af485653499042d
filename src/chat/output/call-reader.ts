// Finds tool calls in text as it streams:
//
//   <tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>
//
// Values have no escapes, so a closing tag ends one only if more markup follows it. Only a few tags' worth of
// text is ever held back, so the cost of a token does not grow with the reply.

import { LIMITS } from "../request.ts";
import { isSurelyString, typedJson } from "./argument-value.ts";
import type { ParameterType, ParameterTypes } from "./tool-schema.ts";

/** Every character that is read goes to `text` or to `markup`, in order. */
export interface CallSink {
  text(text: string): void;
  markup?(text: string): void;
  call(name: string): void;
  arguments(json: string): void;
  /** `whole` is false if the call broke off without a closing tag. */
  callEnd(whole: boolean): void;
}

/** Tags that follow one another, with spaces between them or none. One that ends in `=` takes a name and `>`. */
type Tags = readonly string[];

const OPEN_CALL: Tags = ["<tool_call>", "<function="];
const OPEN_VALUE: Tags = ["<parameter="];
const CLOSE_CALL: Tags = ["</function>", "</tool_call>"];
const AFTER_VALUE: readonly Tags[] = [
  OPEN_VALUE,
  CLOSE_CALL,
  ["</tool_call>"],
  ["</function>", "<tool_call>"],
];
const CLOSE_VALUE = "</parameter>";
const VALUE_ENDS: readonly Tags[] = AFTER_VALUE.map((tags) => [CLOSE_VALUE, ...tags]);
const LAST_VALUE_END = /^\n?<\/(parameter|function)>/;
const LONGEST_GAP = 32;
const UNDECLARED: ParameterType = { types: [], required: false };

type Match = { readonly end: number; readonly name: string } | "maybe" | undefined;

interface Value {
  readonly key: string;
  readonly type: ParameterType;
  /** What has not been sent. */
  text: string;
  streaming: boolean;
  /** Whether a newline followed the opening tag. Undefined until that is seen. */
  framed?: boolean;
}

interface Call {
  readonly parameters: ParameterTypes | undefined;
  readonly keys: Set<string>;
  value?: Value;
}

export class CallReader {
  private held = "";
  private call: Call | undefined;

  constructor(
    private readonly tools: ReadonlyMap<string, ParameterTypes>,
    private readonly sink: CallSink,
  ) {}

  push(text: string): void {
    this.held += text;
    while (this.held !== "" && this.advance());
  }

  /** Gives up what is held. If the model `ended` its turn, missing closing tags are made good. False if a call is cut. */
  finish(ended: boolean): boolean {
    const { call, held } = this;
    if (!call) {
      this.pass(held.length);
      return true;
    }
    this.skip(held.length);
    if (!ended || (call.value && !LAST_VALUE_END.test(held))) return false;
    if (call.value) this.endValue(call, call.value);
    this.endCall(call, true);
    return true;
  }

  /** False once more text is needed. */
  private advance(): boolean {
    const { call } = this;
    if (!call) return this.readText();
    return call.value ? this.readValue(call, call.value) : this.readTag(call);
  }

  private readText(): boolean {
    const { held } = this;
    for (let at = held.indexOf("<"); at >= 0; at = held.indexOf("<", at + 1)) {
      const found = match(held, at, OPEN_CALL);
      if (!found) continue;
      this.pass(at);
      if (found === "maybe") return false;
      this.call = { parameters: this.tools.get(found.name), keys: new Set() };
      this.sink.call(found.name);
      this.skip(found.end - at);
      return true;
    }
    this.pass(held.length);
    return false;
  }

  private readTag(call: Call): boolean {
    this.skip(this.held.length - this.held.trimStart().length);
    const matches = AFTER_VALUE.map((tags) => match(this.held, 0, tags));
    const [parameter, whole, bare] = matches.map((found) => (found === "maybe" ? undefined : found));
    if (parameter) {
      const type = call.parameters?.get(parameter.name) ?? UNDECLARED;
      call.value = { key: parameter.name, type, text: "", streaming: false };
      this.skip(parameter.end);
      return true;
    }
    if (matches.includes("maybe")) return false;
    const end = (whole ?? bare)?.end ?? (this.held.startsWith(CLOSE_CALL[0]) ? CLOSE_CALL[0].length : 0);
    this.skip(end);
    this.endCall(call, end > 0);
    return true;
  }

  private readValue(call: Call, value: Value): boolean {
    if (value.framed === undefined) {
      value.framed = this.held.startsWith("\n");
      if (value.framed) this.skip(1);
    }
    const { held } = this;
    for (let at = held.indexOf("<"); at >= 0; at = held.indexOf("<", at + 1)) {
      const ownLine = held[at - 1] === "\n";
      const matches = (ownLine ? [...VALUE_ENDS, CLOSE_CALL] : VALUE_ENDS).map((tags) =>
        match(held, at, tags),
      );
      if (!matches.some(Boolean)) continue;
      const ends = matches.some((found) => typeof found === "object");
      const endsLine = held[at + CLOSE_VALUE.length] === "\n";
      const empty = at === 0 && value.text === "" && !value.streaming;
      if (ends && value.framed && !ownLine && !endsLine && !empty) continue;
      this.addToValue(call, value, at - Number(ownLine));
      if (!ends) return false;
      this.skip(Number(ownLine) + (held.startsWith(CLOSE_VALUE, at) ? CLOSE_VALUE.length : 0));
      this.endValue(call, value);
      return true;
    }
    this.addToValue(call, value, held.length - Number(held.endsWith("\n")));
    return false;
  }

  private addToValue(call: Call, value: Value, length: number): void {
    if (length === 0) return;
    value.text += this.skip(length);
    if (!value.streaming) {
      if (!isSurelyString(value.type, value.text.length) || call.keys.has(value.key)) return;
      value.streaming = true;
      this.addMember(call, value.key, '"');
    }
    this.sink.arguments(JSON.stringify(value.text).slice(1, -1));
    value.text = "";
  }

  private endValue(call: Call, { key, type, text, streaming }: Value): void {
    call.value = undefined;
    if (streaming) this.sink.arguments('"');
    if (call.keys.has(key)) return;
    const json = typedJson(text, type);
    if (json !== undefined) this.addMember(call, key, json);
  }

  private addMember({ keys }: Call, key: string, json: string): void {
    this.sink.arguments(`${keys.size === 0 ? "{" : ","}${JSON.stringify(key)}:${json}`);
    keys.add(key);
  }

  private endCall({ keys }: Call, whole: boolean): void {
    this.call = undefined;
    this.sink.arguments(keys.size === 0 ? "{}" : "}");
    this.sink.callEnd(whole);
  }

  private pass(length: number): void {
    if (length > 0) this.sink.text(this.take(length));
  }

  private skip(length: number): string {
    const text = this.take(length);
    if (length > 0) this.sink.markup?.(text);
    return text;
  }

  private take(length: number): string {
    const text = this.held.slice(0, length);
    this.held = this.held.slice(length);
    return text;
  }
}

/** "maybe" if `text` ends before it is known whether `tags` are at `start`. */
function match(text: string, start: number, tags: Tags): Match {
  let at = start;
  for (const tag of tags) {
    const gapEnd = at > start ? Math.min(at + LONGEST_GAP, text.length) : at;
    while (at < gapEnd && " \t\r\n".includes(text[at])) at++;
    if (!text.startsWith(tag, at))
      return text.length - at < tag.length && tag.startsWith(text.slice(at)) ? "maybe" : undefined;
    at += tag.length;
  }
  if (text[at - 1] !== "=") return { end: at, name: "" };
  const rest = text.slice(at, at + LIMITS.nameLength + 1);
  const length = rest.search(/[<>\n]/);
  if (length < 0) return rest.length > LIMITS.nameLength ? undefined : "maybe";
  const name = rest
    .slice(0, length)
    .trim()
    .replace(/^"(.+)"$/, "$1");
  return rest[length] === ">" && name !== "" ? { end: at + length + 1, name } : undefined;
}
