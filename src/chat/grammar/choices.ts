// xgrammar joins the states of choices that begin alike and of those that end alike in one sweep, and so admits
// mixtures: the enum ["21", "1", "2"] admits "111". An empty rule of its own before each choice keeps it apart.

import { EBNF_PART } from "./counts.ts";

/** Longer lists of choices are nested, since every rule adds to the time of compiling. */
const WIDEST = 32;
const EMPTY_RULES = Array.from({ length: WIDEST }, (_, i) => `apart_${i} ::= ""`);

/** `grammar` is EBNF with one rule on a line. The `basic_` rules of plain JSON are sound as they are. */
export function withChoicesApart(grammar: string): string {
  const rules = grammar.split("\n").map((rule) => {
    const [, name, body] = /^(?!basic_)(\S+) ::= (.*)/s.exec(rule) ?? [];
    return name ? `${name} ::= ${group(body.matchAll(EBNF_PART))}` : rule;
  });
  return [...rules, ...EMPTY_RULES].join("\n");
}

/** Reads up to the `)` that closes the group. */
function group(parts: Iterator<RegExpExecArray>): string {
  const choices = [""];
  for (let next = parts.next(); !next.done && next.value[0] !== ")"; next = parts.next()) {
    const [part] = next.value;
    if (part === "|") choices.push("");
    else choices[choices.length - 1] += part === "(" ? `(${group(parts)})` : part;
  }
  return apart(choices);
}

function apart(choices: readonly string[]): string {
  if (choices.length === 1) return choices[0];
  if (choices.length <= WIDEST) return choices.map((choice, i) => `apart_${i} ${choice}`).join(" | ");
  const lists = Array.from({ length: Math.ceil(choices.length / WIDEST) }, (_, i) =>
    choices.slice(i * WIDEST, (i + 1) * WIDEST),
  );
  return apart(lists.map((list) => `(${apart(list)})`));
}
