// Markdown as DOM nodes, straight from the lexer's tokens, so that a model's text stays text.

import type { MarkedToken, Token, Tokens } from "marked";
import temml from "temml";
import { codeBlock } from "./code.ts";
import { lex, type MathToken } from "./dialect.ts";
import { type Child, element, patch } from "./dom.ts";
import { restoredCode, sectionsOf } from "./sections.ts";

const HEADINGS = ["h1", "h2", "h3", "h4", "h5", "h6"] as const;

/** The parser only ever sees one entity, which cannot hold a tag. */
function decoded(text: string): string {
  const parse = (entity: string) =>
    new DOMParser().parseFromString(`<p>${entity}`, "text/html").body.textContent;
  return text.replace(/&#?\w{1,32};/g, parse);
}

function literal(tag: "p" | "span" | "pre", text: string): HTMLElement {
  return element(tag, { className: "literal" }, [restoredCode(text)]);
}

/** An image is a link too, since fetching it would hand its address to whoever the model named. */
function link({ href, raw }: Tokens.Link | Tokens.Image, children: Child[]): Child {
  const url = URL.parse(decoded(href));
  if (!url || !["http:", "https:", "mailto:"].includes(url.protocol)) return literal("span", raw);
  return element(
    "a",
    { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" },
    children,
  );
}

/** A formula that Temml cannot read is shown as it was written. */
function math({ tex, display, raw }: MathToken): Child {
  const holder = element("span", { className: display ? "formula" : "" });
  try {
    // A model that writes "%" means per cent, and TeX would drop the rest of the line as a comment.
    const source = tex.replace(/(?<!\\)%/g, "\\%");
    temml.render(source, holder, { displayMode: display, throwOnError: true, maxSize: [20, 200] });
  } catch {
    return literal("span", raw);
  }
  // A \label must not take the id of a part of the page.
  for (const labelled of holder.querySelectorAll("[id]")) labelled.removeAttribute("id");
  return holder;
}

function table({ header, rows, raw }: Tokens.Table, growing: boolean): Child {
  const cellsOf = (line: string) =>
    line
      .trim()
      .replace(/^\||\|$/g, "")
      .split(/(?<!\\)\|/).length;
  // Markdown drops the cells that a row has too many of.
  if (raw.split("\n").some((line) => cellsOf(line) > header.length)) return literal("pre", raw);
  const row = (cells: Tokens.TableCell[]) =>
    element(
      "tr",
      {},
      cells.map(({ header, align, tokens }) =>
        element(header ? "th" : "td", { className: align ?? "" }, nodes(tokens, growing)),
      ),
    );
  const sections = [element("thead", {}, [row(header)]), element("tbody", {}, rows.map(row))];
  return element("div", { className: "table" }, [element("table", {}, sections)]);
}

function nodes(tokens: readonly Token[], growing: boolean): Child[] {
  return tokens.flatMap((token) => node(token as MarkedToken | MathToken, growing));
}

function node(token: MarkedToken | MathToken, growing: boolean): Child | Child[] {
  const inner = (tokens: readonly Token[]) => nodes(tokens, growing);
  switch (token.type) {
    case "space":
      return [];
    case "text":
      return token.tokens ? inner(token.tokens) : decoded(restoredCode(token.text));
    case "escape":
      return token.text;
    case "math":
      return math(token);
    case "paragraph":
      return element("p", { dir: "auto" }, inner(token.tokens));
    case "heading":
      return element(HEADINGS[token.depth - 1], { dir: "auto" }, inner(token.tokens));
    case "strong":
    case "em":
    case "del":
    case "blockquote":
      return element(token.type, {}, inner(token.tokens));
    case "br":
    case "hr":
      return element(token.type);
    // The dialect knows one tag.
    case "html":
      return element("br");
    case "codespan":
      return element("code", {}, [restoredCode(token.text)]);
    case "code":
      return codeBlock(restoredCode(token.text), token.lang ?? "", growing);
    case "list":
      return element(token.ordered ? "ol" : "ul", {}, inner(token.items));
    case "list_item": {
      const number = /^\s*(\d+)/.exec(token.raw)?.[1];
      return element("li", number ? { value: Number(number) } : {}, inner(token.tokens));
    }
    case "checkbox":
      return element("input", { type: "checkbox", defaultChecked: token.checked, disabled: true });
    case "table":
      return table(token, growing);
    case "link":
      return link(token, inner(token.tokens));
    case "image":
      return link(token, [token.text || token.href]);
    default:
      return literal("span", token.raw);
  }
}

function section(text: string, growing: boolean): HTMLElement {
  try {
    return element("div", {}, nodes(lex(text), growing));
  } catch {
    // Thousands of nested quotes overflow the lexer's stack.
    return element("div", {}, [literal("p", text)]);
  }
}

/** Shows growing text. Only the sections that have changed are lexed again. */
export class MarkdownView {
  readonly root = element("div", { className: "answer" });
  /** The text of each child, unless it was drawn while it was still growing. */
  private complete: string[] = [];

  show(text: string, growing: boolean): void {
    const { root } = this;
    const sections = sectionsOf(text, growing);
    const complete = growing ? sections.slice(0, -1) : sections;
    for (const [i, source] of sections.entries()) {
      if (source === this.complete[i]) continue;
      const fresh = section(source, i === complete.length);
      if (i < root.children.length) patch(root.children[i], fresh);
      else root.append(fresh);
    }
    while (root.children.length > sections.length) root.lastChild?.remove();
    this.complete = complete;
  }
}
