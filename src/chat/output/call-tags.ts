// The tags of a tool call. `<tool_call>` and `</tool_call>` are tokens of their own, and the same characters spelt in
// ordinary tokens are only text. The reader keeps the two apart by writing such a token as `<` and a lone surrogate,
// which decoded text never holds.

import { LIMITS } from "../request.ts";

const OPEN = "<\uDC00";
const CLOSE = "<\uDC01";
/** The model ended its turn, or was cut off. */
export const END = "<\uDC02";
export const CUT = "<\uDC03";

export interface Tag {
  /** A `closer` is any `</name>`, and `speltOpen` is `<tool_call>` in ordinary tokens. */
  readonly kind: "open" | "close" | "end" | "cut" | "speltOpen" | "function" | "parameter" | "closer";
  readonly name: string;
  /** Whether it has the form `<parameter name="KEY">`. */
  readonly attribute: boolean;
  readonly end: number;
}

/** More text is needed to tell. */
export const MAYBE = "maybe";
export type Found<T> = T | typeof MAYBE | undefined;

const MARKS = ["open", "close", "end", "cut"] as const;
/** With a bound on the spaces between tags, so is there one on the text that waits for a decision. */
const GAP = /\s{0,32}/y;
const NAME = `{1,${LIMITS.nameLength + 2}}`;
const NAMED = new RegExp(
  `<(function|parameter)(=| name=)(?:([^<>\\n]${NAME})>|([\\w.-]${NAME})(?=\\n))`,
  "y",
);
const CLOSER = new RegExp(`</([\\w.:-]${NAME})>`, "y");
const UNFINISHED = new RegExp(`<(?:/|function|parameter)[^<>\\n]{0,${LIMITS.nameLength + 8}}$`, "y");
const STARTS = ["<function", "<parameter", "<tool_call>"];

export function marked(text: string): string {
  return text.replaceAll("<tool_call>", OPEN).replaceAll("</tool_call>", CLOSE);
}

export function spelt(text: string): string {
  if (text.isWellFormed()) return text;
  return text.replaceAll(OPEN, "<tool_call>").replaceAll(CLOSE, "</tool_call>");
}

export function tagAt(text: string, at: number): Found<Tag> {
  if (text[at] !== "<") return at < text.length ? undefined : MAYBE;
  const plain = (kind: Tag["kind"], length: number, name = "") => ({
    kind,
    name,
    attribute: false,
    end: at + length,
  });
  const mark = MARKS[text.charCodeAt(at + 1) - OPEN.charCodeAt(1)];
  if (mark) return plain(mark, OPEN.length);
  if (text.startsWith("<tool_call>", at)) return plain("speltOpen", "<tool_call>".length);
  const closer = matchAt(CLOSER, text, at);
  if (closer) return plain("closer", closer[0].length, closer[1]);
  const [whole, kind, form, closed, unclosed] = matchAt(NAMED, text, at) ?? [];
  if (whole) {
    const name = (closed ?? unclosed).trim().replace(/^(["'])(.+)\1$/, "$2");
    return { kind: kind as Tag["kind"], name, attribute: form !== "=", end: at + whole.length };
  }
  const begun = STARTS.some((start) => text.length - at < start.length && start.startsWith(text.slice(at)));
  return begun || matchAt(UNFINISHED, text, at) ? MAYBE : undefined;
}

export function afterGap(text: string, at: number): number {
  return at + (matchAt(GAP, text, at)?.[0].length ?? 0);
}

/** The tag after any spaces. */
export function nextTag(text: string, at: number): Found<Tag> {
  return tagAt(text, afterGap(text, at));
}

export function matchAt(sticky: RegExp, text: string, at: number): RegExpExecArray | null {
  sticky.lastIndex = at;
  return sticky.exec(text);
}
