// Markdown as models write it. Where CommonMark would swallow characters that were meant as text, they stay.

import { Marked, type Token, Tokenizer, type TokenizerExtension } from "marked";

export interface MathToken {
  readonly type: "math";
  readonly raw: string;
  readonly tex: string;
  readonly display: boolean;
}

/** TeX has no blank line inside a formula, which also bounds the harm of a stray delimiter. */
const BODY = String.raw`(?:(?!\n[ \t]*\n)[^\x60]){1,4000}?`;
const DISPLAY = String.raw`\$\$(${BODY})\$\$|\\\[(${BODY})\\\]`;
/** After Pandoc's rule, which leaves "$5 and $10" and "$HOME/$USER" alone. Padded with spaces, it must look like TeX. */
const DOLLARS = String.raw`\$(?! )((?:\\.|[^$\x60\n\\])+)(?<! )\$(?!\w)|\$ ([a-zA-Z]|(?=[^$\n]*[\\^_=])[^$\x60\n]+) \$(?!\w)`;
const ANY_MATH = String.raw`${DISPLAY}|\\\((${BODY})\\\)|${DOLLARS}`;
const MATH_BLOCK = ` {0,3}(?:${DISPLAY})`;
const [MATH_AHEAD, MATH_BLOCK_AHEAD] = [new RegExp(`^(?:${ANY_MATH})`), new RegExp(`^${MATH_BLOCK}`)];

/** What may stand beside the `*` of a product or a glob. Scripts without spaces are not among them. */
const OPERAND = /[\d\p{sc=Latin}\p{sc=Greek}\p{sc=Cyrillic}]/u;
const MASKED = new RegExp(`${ANY_MATH}|(?<=\\w)\\*+(?=\\w)`, "g");

function mathToken(match: RegExpExecArray | null): MathToken | undefined {
  if (!match) return undefined;
  const tex = match.slice(1).join("");
  return { type: "math", raw: match[0], tex, display: (match[1] ?? match[2]) !== undefined };
}

/** A backslash escapes only Markdown's own marks, and none within a Windows path. */
function literalBackslash(source: string, before: readonly Token[]): Token | undefined {
  if (source[0] !== "\\") return undefined;
  const last = before.at(-1);
  const word = last?.type === "text" ? last.raw.slice(-200).split(/\s/).at(-1) : "";
  const inPath = /\\|\b[A-Za-z]:$|%$|^\.\.?$/.test(word ?? "");
  const escapes = /^\\[*_`|$#~]/.test(source) || (source[1] === "." && /^\d+$/.test(word ?? ""));
  return escapes && !inPath ? undefined : { type: "text", raw: "\\", text: "\\" };
}

const EXTENSIONS: TokenizerExtension[] = [
  {
    name: "math",
    level: "block",
    start: (source) => new RegExp(`\\n${MATH_BLOCK}`).exec(source)?.index,
    tokenizer: (source) => mathToken(MATH_BLOCK_AHEAD.exec(source)),
  },
  {
    name: "math",
    level: "inline",
    start: (source) => source.indexOf("$"),
    tokenizer: (source, before) => mathToken(MATH_AHEAD.exec(source)) ?? literalBackslash(source, before),
  },
];

const standard = Tokenizer.prototype;
const never = (): undefined => undefined;

const dialect = new Marked({
  gfm: true,
  breaks: true,
  extensions: EXTENSIONS,
  hooks: { emStrongMask: (source) => source.replace(MASKED, (match) => "a".repeat(match.length)) },
  tokenizer: {
    // A definition would vanish, a line of "=" would make a heading, and HTML is text.
    def: never,
    lheading: never,
    html: never,
    tag(source) {
      const raw = /^<br ?\/?>/i.exec(source)?.[0];
      return raw
        ? { type: "html", raw, text: raw, inLink: false, inRawBlock: false, block: false }
        : undefined;
    },
    del(source, masked, before) {
      return source.startsWith("~~") ? standard.del.call(this, source, masked, before) : undefined;
    },
    emStrong(source, masked, before = "") {
      const token = standard.emStrong.call(this, source, masked, before);
      if (!token) return undefined;
      const after = source.charAt(token.raw.length);
      const inWord =
        OPERAND.test(before + after) ||
        /[*_/]/.test(before) ||
        after === "_" ||
        (token.type === "em" && /[)\]]/.test(before));
      const isName = /^__\w+__$/.test(token.raw) || /^[\s*/.]*$/.test(token.text);
      return inWord || isName ? undefined : token;
    },
  },
});

export function lex(text: string): Token[] {
  return dialect.lexer(text);
}
