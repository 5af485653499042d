// Patterns are written for Python, Rust and JavaScript with or without its `u` flag. The validator needs the last.

import { LIMITS } from "../request.ts";
import { unusable } from "./unusable.ts";

/** A class, an escape, a count, Python's named group, or any other one character. */
const PART = /\[(?:\\.|[^\]\\])*\]|\\[pPu]\{[^}]*\}|\\.|\{\d*,?\d*\}|\(\?P</gsu;
const RESPELT: Readonly<Record<string, string>> = { "\\A": "^", "\\Z": "$", "\\z": "$", "(?P<": "(?<" };
const LEADING_FLAGS = /^\(\?([ims]+)\)(.*)/s;

/** The same pattern, in a form that the `u` flag accepts. */
export function unicodePattern(pattern: string): string {
  if (pattern.length > LIMITS.patternLength)
    throw unusable(`A pattern has ${pattern.length} characters, over the limit of ${LIMITS.patternLength}.`);
  const strict = pattern
    .replace(LEADING_FLAGS, "(?$1:(?:$2))")
    .replace(new RegExp(`${PART.source}|[{}\\]]`, PART.flags), respelt);
  try {
    new RegExp(strict, "u");
    return strict;
  } catch {
    throw unusable(`${JSON.stringify(pattern)} is not a regular expression.`);
  }
}

/** Of a pattern from `unicodePattern`: its flags, if they are set for all of it, and the rest. */
export function flagsAndSource(pattern: string): [flags: string, source: string] {
  const [, flags = "", source = pattern] = /^\(\?([ims]+):\(\?:(.*)\)\)$/s.exec(pattern) ?? [];
  return [flags, source];
}

/** A pattern that matches where `pattern` matches all of a text. */
export function wholeMatch(pattern: string): string {
  const [flags, source] = flagsAndSource(unicodePattern(pattern));
  const whole = flags.includes("m") ? `(?<![^])(?:${source})(?![^])` : `^(?:${source})$`;
  return flags ? `(?${flags})${whole}` : whole;
}

function respelt(part: string): string {
  if (part[0] === "[") return part.replace(/(-?)(\\[dDsSwW])(-?)|\\./gsu, inClass);
  if (/^\{,\d+\}$/.test(part)) return `{0${part.slice(1)}`;
  if (/^(\{,?\}|[{}\]])$/.test(part)) return RegExp.escape(part);
  return RESPELT[part] ?? withoutIdleEscape(part);
}

/** A hyphen beside a set such as `\w` is a character, not a range. */
function inClass(found: string, before?: string, set?: string, after?: string): string {
  return set ? `${before && "\\-"}${set}${after && "\\-"}` : withoutIdleEscape(found);
}

/** `\_` and `\@` stand for the characters themselves. */
function withoutIdleEscape(part: string): string {
  return /^\\[^a-zA-Z\d]$/u.test(part) ? `\\u{${part.codePointAt(1)?.toString(16)}}` : part;
}
