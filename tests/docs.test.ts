import { expect, test } from "bun:test";
import { existsSync, readFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { marked } from "marked";
import { ROOT } from "../tools/native/target.ts";

const PAGES = ["README.md", ...new Bun.Glob("docs/*.md").scanSync({ cwd: ROOT })].sort();
const SOURCE_PATH =
  /^(\.\/)?(\.ci|\.github|cpu|cuda|deploy|docs|dylib|fixtures|metal|src|tests|tools)\/[\w./-]*$/;

function tokensOf(page, ...types) {
  const found = [];
  marked.walkTokens(marked.lexer(readFileSync(join(ROOT, page), "utf8")), (token) => {
    if (types.includes(token.type)) found.push(token);
  });
  return found;
}

/** As GitHub makes them. */
function anchorsOf(page) {
  return tokensOf(page, "heading").map(({ text }) =>
    text
      .toLowerCase()
      .replace(/[^\p{L}\p{N}_ -]/gu, "")
      .replaceAll(" ", "-"),
  );
}

function linksOf(page) {
  return tokensOf(page, "link", "image")
    .filter(({ href }) => !URL.canParse(href))
    .map(({ href }) => {
      const [file, anchor] = href.split("#");
      return { href, anchor, target: file ? join(dirname(page), file) : page };
    });
}

test.each(PAGES)("the links of %s lead to a file and a heading", (page) => {
  const broken = linksOf(page).filter(
    ({ target, anchor }) =>
      !existsSync(join(ROOT, target)) || (anchor && !anchorsOf(target).includes(anchor)),
  );
  expect(broken.map(({ href }) => href)).toEqual([]);
});

test.each(PAGES)("the source files that %s names exist", (page) => {
  const paths = tokensOf(page, "code", "codespan")
    .flatMap(({ text }) => text.split(/\s+/))
    .filter((word) => SOURCE_PATH.test(word));
  // `bun test` takes the start of a file's name.
  const exists = (path) => [path, `${path}.test.ts`].some((name) => existsSync(join(ROOT, name)));
  expect(paths.filter((path) => !exists(path))).toEqual([]);
});

test("the README links to every page", () => {
  const linked = linksOf("README.md").map(({ target }) => target);
  expect(PAGES.filter((page) => page !== "README.md" && !linked.includes(page))).toEqual([]);
});
