// Keeps the end of the chat in sight, until the reader scrolls up.

import { byId } from "./dom.ts";

const NEAR_END_PX = 24;

const scroller = byId("scroller");
let following = true;
let lastTop = 0;

function noteScroll(): void {
  const { scrollTop, scrollHeight, clientHeight } = scroller;
  following = scrollHeight - scrollTop - clientHeight < NEAR_END_PX || (following && scrollTop >= lastTop);
  lastTop = scrollTop;
}

export function scrollToEnd(): void {
  scroller.scrollTop = scroller.scrollHeight;
  following = true;
  lastTop = scroller.scrollTop;
}

/** Makes a change, and scrolls to the end if the reader was there. */
export function follow(change: () => void = () => {}): void {
  // The scroll event may not have come yet.
  noteScroll();
  change();
  if (following) scrollToEnd();
}

scroller.onscroll = noteScroll;
// The message box, the figures and a phone's keyboard all take their room from the chat.
new ResizeObserver(() => follow()).observe(scroller);
