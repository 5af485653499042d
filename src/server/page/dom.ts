export type Child = Node | string;

/** A string child becomes a text node. Nothing on the page is ever parsed as HTML. */
export function element<K extends keyof HTMLElementTagNameMap>(
  tag: K,
  properties: Partial<HTMLElementTagNameMap[K]> = {},
  children: readonly Child[] = [],
): HTMLElementTagNameMap[K] {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function byId<T extends HTMLElement>(id: string): T {
  return document.getElementById(id) as T;
}

/** Browsers offer the clipboard only on https and on loopback. */
export function copyButton(text: () => string): HTMLButtonElement {
  const button = element("button", { type: "button", className: "quiet", hidden: !navigator.clipboard }, [
    "Copy",
  ]);
  button.onclick = async () => {
    await navigator.clipboard.writeText(text());
    button.textContent = "Copied";
    setTimeout(() => button.replaceChildren("Copy"), 1500);
  };
  return button;
}
