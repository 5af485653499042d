export type Child = Node | string;

/** A string child becomes a text node. No text from a model or a user is ever put on the page as HTML. */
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

export function button(label: string, onclick: () => unknown, name = label): HTMLButtonElement {
  return element("button", { type: "button", className: "quiet", ariaLabel: name, onclick }, [label]);
}

/** Browsers offer the clipboard only on https and on loopback. */
export function copyButton(text: (button: HTMLElement) => string): HTMLButtonElement {
  const copy = button("Copy", async () => {
    await navigator.clipboard.writeText(text(copy));
    copy.textContent = "Copied";
    setTimeout(() => copy.replaceChildren("Copy"), 1500);
  });
  copy.hidden = !navigator.clipboard;
  return copy;
}

/** Enter also confirms a word in an input method, and on a touch screen it is the only way to begin a line. */
export function isSendKey(event: KeyboardEvent): boolean {
  const typesLines =
    matchMedia("(hover: none) and (pointer: coarse)").matches && !event.ctrlKey && !event.metaKey;
  return event.key === "Enter" && !event.shiftKey && !event.isComposing && !typesLines;
}

/** Makes `shown`'s children equal to `wanted`'s, and keeps what nodes it can, and so the reader's selection and clicks. */
export function patch(shown: Node, wanted: Node): void {
  const [before, after] = [[...shown.childNodes], [...wanted.childNodes]];
  for (const [i, fresh] of after.entries()) {
    const old = before[i];
    if (!old) shown.appendChild(fresh);
    else if (old instanceof Text && fresh instanceof Text) extend(old, fresh.data);
    else if (!old.cloneNode().isEqualNode(fresh.cloneNode())) old.replaceWith(fresh);
    else if (!old.isEqualNode(fresh)) patch(old, fresh);
  }
  for (const old of before.slice(after.length)) old.remove();
}

export function extend(node: Text, text: string): void {
  if (!text.startsWith(node.data)) node.data = text;
  else if (text.length > node.length) node.appendData(text.slice(node.length));
}

/** Shows a fault above the message box, with buttons that mend it. With no arguments it clears the last one. */
export function notify(message = "", remedies: readonly HTMLElement[] = []): void {
  byId("notice").replaceChildren(...(message ? [element("p", {}, [message]), ...remedies] : []));
}

export function count(value: number): string {
  return value.toLocaleString("en");
}
