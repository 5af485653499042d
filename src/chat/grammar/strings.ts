// Strings as terminals. A pattern becomes a terminal from right to left: each element is joined to the terminal of
// all that follows it, so a lookahead is an intersection with that rest, and `$` is the rest being empty.

import { CharSet, type Concatenation, type Element, JS, type NoParent } from "refa";
import { flagsAndSource } from "./dialects.ts";
import { FORMATS } from "./formats.ts";
import { either, type Lark, literal, repeated } from "./lark.ts";
import type { Node } from "./schema.ts";

type Alternatives = readonly NoParent<Concatenation>[];

const LAST_CODE_POINT = 0x10ffff;
const setOf = (...ranges: [number, number][]): CharSet =>
  CharSet.empty(LAST_CODE_POINT).union(ranges.map(([min, max]) => ({ min, max })));
const SCALARS = setOf([0, 0xd7ff], [0xe000, LAST_CODE_POINT]);
const BEYOND_ASCII = SCALARS.without(setOf([0, 0x7f]));
const MUST_ESCAPE = setOf([0, 0x1f], [0x22, 0x22], [0x5c, 0x5c]);
const SHORT_ESCAPES = Object.entries({
  '"': '"',
  "\\": "\\\\",
  "/": "\\/",
  "\b": "b",
  "\f": "f",
  "\n": "n",
  "\r": "r",
  "\t": "t",
});
const HEX = "[0-9a-fA-F]";
/** After `\u`: any character beyond ASCII, with surrogates only in pairs. */
const WIDE_ESCAPE = String.raw`00[89a-fA-F]${HEX}|0[1-9a-fA-F]${HEX}{2}|[1-9a-cefA-CEF]${HEX}{3}|[dD][0-7]${HEX}{2}|[dD][89abAB]${HEX}{2}\\u[dD][c-fC-F]${HEX}{2}`;
/** A longer bound is left to validation, since the lexer has a state for each length. */
const LONGEST_COUNTED = 50_000;
const EMPTY = '""';

/** Writes the characters of strings: as they are, or with JSON's escapes. Quotes are the caller's. */
export class Strings {
  /** Any text. */
  readonly any: string;
  private readonly character: string;
  private readonly searches = new Map<string, string | undefined>();
  /** Assertions that were left out, which lets more through. Validation holds an answer to them. */
  private omissions = 0;

  constructor(
    private readonly lark: Lark,
    private readonly escaped: boolean,
  ) {
    this.character = this.oneOf(SCALARS) as string;
    this.any = lark.terminal(`${this.character}*`);
  }

  exactly(text: string): string {
    return literal(this.escaped ? JSON.stringify(text).slice(1, -1) : text);
  }

  /** The strings that all of `nodes` accept. */
  fitting(nodes: readonly Node[]): string | undefined {
    const least = Math.max(0, ...nodes.map(({ minLength = 0 }) => minLength));
    const most = Math.min(...nodes.map(({ maxLength = Number.POSITIVE_INFINITY }) => maxLength));
    const patterns = nodes.flatMap(({ pattern, format = "" }) =>
      [pattern ?? [], FORMATS.get(format) ?? []].flat(),
    );
    const parts = patterns.map((pattern) => this.search(pattern));
    if (least > most || parts.includes(undefined)) return undefined;
    if (least > 0 || most <= LONGEST_COUNTED)
      parts.push(repeated(this.character, least, most > LONGEST_COUNTED ? Number.POSITIVE_INFINITY : most));
    return parts.length === 0 ? this.any : this.lark.terminal(parts.join(" & "));
  }

  /** The strings in which `pattern` finds a match. */
  search(pattern: string): string | undefined {
    return this.searches.getOrInsertComputed(pattern, () => {
      const [flags, source] = flagsAndSource(pattern);
      const parser = JS.Parser.fromLiteral({ source, flags: `u${flags}` });
      const { alternatives } = parser.parse({
        backreferences: "unknown",
        maxBackreferenceWords: 0,
      }).expression;
      const [first, later] = [true, false].map((atStart) => this.choice(alternatives, this.any, atStart));
      if (first === later) return first && this.lark.terminal(`${this.any} ${first}`);
      return this.union([first, later && `${this.character}+ ${later}`]);
    });
  }

  private choice(alternatives: Alternatives, rest: string, atStart: boolean): string | undefined {
    if (!alternatives.some(asserts)) return this.joined(this.plain(alternatives), rest);
    return this.union(
      alternatives.map(({ elements }) =>
        elements.reduceRight<string | undefined>(
          (after, element) => after && this.before(element, after, atStart),
          rest,
        ),
      ),
    );
  }

  private before(element: NoParent<Element>, rest: string, atStart: boolean): string | undefined {
    if (element.type === "Alternation") return this.choice(element.alternatives, rest, atStart);
    if (element.type === "Quantifier" && element.max === 1)
      return this.union([this.choice(element.alternatives, rest, atStart), element.min === 0 && rest]);
    if (element.type !== "Assertion") return this.joined(this.element(element), rest);
    const { kind, negate, alternatives } = element;
    const [only, ...others] = alternatives.flatMap(({ elements }) => elements);
    if (negate && others.length === 0 && only?.type === "CharacterClass" && only.characters.isAll) {
      if (kind === "behind") return atStart ? rest : undefined;
      return rest === this.any || rest === EMPTY ? EMPTY : this.lark.terminal(`${rest} & ${EMPTY}`);
    }
    if (kind === "behind") return this.joined(this.element(element), rest);
    const { omissions } = this;
    const ahead = this.choice(alternatives, this.any, atStart);
    if (!negate) return ahead && this.lark.terminal(`${rest} & ${ahead}`);
    // The complement of too much would be too little.
    return ahead && omissions === this.omissions ? this.lark.terminal(`${rest} & ~${ahead}`) : rest;
  }

  private plain(alternatives: Alternatives): string | undefined {
    return this.union(
      alternatives.map(({ elements }) => {
        const parts = elements.map((element) => this.element(element));
        return parts.includes(undefined) ? undefined : parts.join(" ") || EMPTY;
      }),
    );
  }

  private element(element: NoParent<Element>): string | undefined {
    if (element.type === "CharacterClass") return this.oneOf(element.characters);
    if (element.type === "Alternation") return this.plain(element.alternatives);
    if (element.type === "Quantifier") {
      const item = this.plain(element.alternatives);
      if (item) return repeated(item, element.min, element.max);
      return element.min === 0 ? EMPTY : undefined;
    }
    this.omissions++;
    return element.type === "Assertion" ? EMPTY : this.any;
  }

  private oneOf(set: CharSet): string | undefined {
    const bare = this.escaped ? set.intersect(SCALARS).without(MUST_ESCAPE) : set.intersect(SCALARS);
    const code = (point: number): string => `\\x{${point.toString(16)}}`;
    const ranges = bare.ranges.map(({ min, max }) => (min === max ? code(min) : `${code(min)}-${code(max)}`));
    const spellings = [
      ...(bare.isEmpty ? [] : [`[${ranges.join("")}]`]),
      ...(this.escaped ? escapesOf(set) : []),
    ];
    return spellings.length === 0 ? undefined : this.lark.terminal(`/${spellings.join("|")}/`);
  }

  private joined(first: string | undefined, rest: string): string | undefined {
    return first && this.lark.terminal(`${first} ${rest}`);
  }

  private union(choices: readonly (string | undefined | false)[]): string | undefined {
    const body = either(choices);
    return body && this.lark.terminal(body);
  }
}

function asserts({ elements }: NoParent<Concatenation>): boolean {
  return elements.some(
    (element) =>
      element.type === "Assertion" || ("alternatives" in element && element.alternatives.some(asserts)),
  );
}

/** `\uXXXX` is offered for a whole block or not at all: the controls, ASCII, and all beyond it. */
function escapesOf(set: CharSet): string[] {
  const short = SHORT_ESCAPES.filter(([letter]) => set.has(letter.charCodeAt(0))).map(([, name]) => name);
  const long = [
    set.isSupersetOf({ min: 0, max: 0x1f }) && `00[01]${HEX}`,
    set.isSupersetOf({ min: 0x20, max: 0x7f }) && `00[2-7]${HEX}`,
    set.isSupersetOf(BEYOND_ASCII) && WIDE_ESCAPE,
  ].filter(Boolean);
  return [
    ...(short.length > 0 ? [String.raw`\\[${short.join("")}]`] : []),
    ...(long.length > 0 ? [String.raw`\\u(${long.join("|")})`] : []),
  ];
}
