import hljs from "@highlightjs/cdn-assets/es/highlight.min.js";
import { type Child, copyButton, element } from "./dom.ts";

/** Longer code is coloured once its block is complete, and still longer code never. */
const MAX_COLOURED = { growing: 4_000, complete: 200_000 };

/** Takes only text and class names from the highlighter's markup, which was parsed in an inert document. */
function spans(parent: Node): Child[] {
  return [...parent.childNodes].map((node) =>
    node instanceof Element
      ? element("span", { className: node.className }, spans(node))
      : (node.textContent ?? ""),
  );
}

function coloured(text: string, language: string): Child[] {
  const { value } = hljs.highlight(text, { language, ignoreIllegals: true });
  return spans(new DOMParser().parseFromString(`<body>${value}`, "text/html").body);
}

export function codeBlock(text: string, info: string, growing: boolean): HTMLElement {
  const [language] = info.split(/\s/);
  const plain = !hljs.getLanguage(language) || text.length > MAX_COLOURED[growing ? "growing" : "complete"];
  // The button outlives this text while the block grows, so it reads the page.
  const copy = copyButton((button) => button.closest("figure")?.querySelector("code")?.textContent ?? "");
  return element("figure", {}, [
    element("figcaption", {}, [element("span", {}, [info]), copy]),
    element("pre", {}, [element("code", {}, plain ? [text] : coloured(text, language))]),
  ]);
}
