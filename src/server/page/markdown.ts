// Markdown as DOM nodes, straight from the lexer's tokens, so that a model's text stays text.

import { Lexer, type MarkedToken, type Token, type Tokens } from "marked";
import { type Child, copyButton, element } from "./dom.ts";

const HEADINGS = ["h1", "h2", "h3", "h4", "h5", "h6"] as const;

/** The parser only ever sees one entity, which cannot hold a tag. */
function decoded(text: string): string {
  const parse = (entity: string) =>
    new DOMParser().parseFromString(`<p>${entity}`, "text/html").body.textContent;
  return text.replace(/&#?\w{1,32};/g, parse);
}

/** An image is a link too, since fetching it would hand its address to whoever the model named. */
function link(href: string, children: Child[]): Child {
  const url = URL.parse(decoded(href));
  if (!url || !["http:", "https:", "mailto:"].includes(url.protocol)) return element("span", {}, children);
  return element(
    "a",
    { href: url.href, title: url.href, target: "_blank", rel: "noopener noreferrer" },
    children,
  );
}

function table({ header, rows }: Tokens.Table): Child {
  const row = (cells: Tokens.TableCell[]) =>
    element(
      "tr",
      {},
      cells.map(({ header, align, tokens }) => {
        const cell = element(header ? "th" : "td", {}, nodes(tokens));
        cell.style.textAlign = align ?? "";
        return cell;
      }),
    );
  const sections = [element("thead", {}, [row(header)]), element("tbody", {}, rows.map(row))];
  return element("div", { className: "table" }, [element("table", {}, sections)]);
}

function codeBlock({ lang = "", text }: Tokens.Code): Child {
  return element("figure", {}, [
    element("figcaption", {}, [element("span", {}, [lang]), copyButton(() => text)]),
    element("pre", {}, [element("code", {}, [text])]),
  ]);
}

function nodes(tokens: readonly Token[]): Child[] {
  return tokens.flatMap((token) => node(token as MarkedToken));
}

function node(token: MarkedToken): Child | Child[] {
  switch (token.type) {
    case "space":
    case "def":
      return [];
    case "text":
      return token.tokens ? nodes(token.tokens) : decoded(token.text);
    case "escape":
      return token.text;
    case "paragraph":
      return element("p", { dir: "auto" }, nodes(token.tokens));
    case "heading":
      return element(HEADINGS[token.depth - 1], { dir: "auto" }, nodes(token.tokens));
    case "strong":
    case "em":
    case "del":
    case "blockquote":
      return element(token.type, {}, nodes(token.tokens));
    case "br":
    case "hr":
      return element(token.type);
    case "codespan":
      return element("code", {}, [token.text]);
    case "code":
      return codeBlock(token);
    case "list":
      return token.ordered
        ? element("ol", { start: Number(token.start) }, nodes(token.items))
        : element("ul", {}, nodes(token.items));
    case "list_item":
      return element("li", {}, nodes(token.tokens));
    case "checkbox":
      return element("input", { type: "checkbox", checked: token.checked, disabled: true });
    case "table":
      return table(token);
    case "link":
      return link(token.href, nodes(token.tokens));
    case "image":
      return link(token.href, [token.text || token.href]);
    default:
      return element("block" in token && token.block ? "p" : "span", { className: "literal" }, [token.raw]);
  }
}

/** Shows growing text. Blocks that have not changed keep their nodes, and so the reader's selection. */
export class MarkdownView {
  readonly root = element("div", { className: "answer" });
  private shown: string[] = [];
  private links = "";

  show(text: string): void {
    try {
      const tokens = Lexer.lex(text, { gfm: true, breaks: true });
      const blocks = tokens.filter(({ type }) => type !== "space" && type !== "def");
      const links = JSON.stringify(tokens.links);
      let same = 0;
      while (links === this.links && same < blocks.length && blocks[same].raw === this.shown[same]) same++;
      while (this.root.childNodes.length > same) this.root.lastChild?.remove();
      this.root.append(...nodes(blocks.slice(same)));
      this.shown = blocks.map(({ raw }) => raw);
      this.links = links;
    } catch {
      // Thousands of nested quotes overflow the lexer's stack.
      this.root.replaceChildren(element("p", { className: "literal" }, [text]));
      this.shown = [];
    }
  }
}
