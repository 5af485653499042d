// The list of stored chats. Each is a link, so Back, Forward and new tabs work as on any page.

import { byId, element, patch } from "./dom.ts";
import { listChats } from "./store.ts";

const SEARCH_MS = 120;

const search = byId<HTMLInputElement>("search");
const toggle = byId("chats-button");
/** As in the style sheet: below this width the list covers the chat. */
const narrow = matchMedia("(width < 56rem)");
let refreshes = 0;

export async function refreshSidebar(): Promise<void> {
  const turn = ++refreshes;
  const chats = await listChats(search.value);
  if (turn !== refreshes) return;
  const links = chats.map(({ id, title }) => {
    const href = `#${encodeURIComponent(id)}`;
    return element("a", { href, title, dir: "auto", ariaCurrent: href === location.hash ? "page" : null }, [
      title,
    ]);
  });
  const list = byId("chats");
  const focused = list.contains(document.activeElement) && document.activeElement?.getAttribute("href");
  const none = search.value.trim() ? "No chat has those words." : "Chats are kept in this browser.";
  patch(list, element("div", {}, links.length > 0 ? links : [element("p", {}, [none])]));
  if (focused) list.querySelector<HTMLElement>(`[href="${focused}"]`)?.focus();
}

function setOpen(open: boolean): void {
  byId("sidebar").hidden = !open;
  toggle.ariaExpanded = String(open);
  byId("chat").inert = open && narrow.matches;
}

/** Gives the chat the screen back, if the list covers it. */
export function leaveSidebar(): void {
  if (narrow.matches) setOpen(false);
  byId("text").focus();
}

export function focusSearch(): void {
  setOpen(true);
  search.focus();
  search.select();
}

let typing = 0;
search.oninput = () => {
  clearTimeout(typing);
  typing = setTimeout(refreshSidebar, SEARCH_MS);
};
byId("sidebar").onkeydown = (event) => {
  const stops = [search, ...byId("chats").querySelectorAll("a")];
  const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (event.key === "Escape") leaveSidebar();
  if (!step) return;
  event.preventDefault();
  stops[stops.indexOf(document.activeElement as HTMLAnchorElement) + step]?.focus();
};
byId("chats").onclick = ({ target }) => target instanceof HTMLAnchorElement && leaveSidebar();
toggle.onclick = () => setOpen(toggle.ariaExpanded !== "true");
narrow.onchange = () => setOpen(!narrow.matches);
setOpen(!narrow.matches);
