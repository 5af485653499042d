// The parts of the page's Markdown that need no browser.

import { expect, test } from "bun:test";
import * as fc from "fast-check";
import { marked } from "marked";
import { lex } from "../../src/server/page/dialect.ts";
import { restoredCode, sectionsOf } from "../../src/server/page/sections.ts";

function codeIn(text, growing) {
  const blocks = [];
  marked.walkTokens(sectionsOf(text, growing).flatMap(lex), (token) => {
    if (token.type === "code") blocks.push(restoredCode(token.text));
  });
  return blocks;
}

test("fenced code comes out as it went in, wherever it stands and wherever the stream has got to", () => {
  const line = fc.string({ unit: fc.constantFrom("\t", " ", "a", "- ", "1. ", "> ", "$$", "`x", "\\", "#") });
  const place = fc.constantFrom(
    ["", ""],
    ["- Do:\n", "  "],
    ["1. A\n   - B\n\n", "     "],
    ["- Do:\n", "\t"],
    ["", "> "],
  );
  const holds = (lines, [before, indent], share) => {
    const code = ["first", ...lines, "last"].join("\n");
    const text = `${before}${`\`\`\`make\n${code}\n\`\`\``.replace(/^/gm, indent)}\n\nAfter.`;
    expect(codeIn(text, false)).toEqual([code]);
    const [part = ""] = codeIn(text.slice(0, (share * text.length) / 100), true);
    expect(code).toStartWith(part);
  };
  fc.assert(fc.property(fc.array(line), place, fc.nat(100), holds), { seed: 1, numRuns: 300 });
});
