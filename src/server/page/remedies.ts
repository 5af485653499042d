// What to say, and what to offer, when a chat has outgrown the context or the server's limit on a body.

import { Refusal } from "./client.ts";
import { button, notify } from "./dom.ts";
import type { Attempt, Thread } from "./thread.ts";

export function offerRemedies(error: Error, thread: Thread, { branch, retry }: Attempt): void {
  const { skipped, imageless } = thread.tree.chat;
  const { status = 0, code = "" } = error instanceof Refusal ? error : {};
  const [full, large] = [code === "context_length_exceeded", status === 413];
  const earlier = branch.length - 1;
  const offer = (label: string, counts: Parameters<Thread["leaveOut"]>[0]) =>
    button(label, () => thread.leaveOut(counts).then(retry));

  const remedies: HTMLElement[] = [];
  const withImages = branch
    .slice(Math.max(skipped, imageless), earlier)
    .some(({ files }) => files.some(({ type }) => type === "image"));
  if (withImages && (full || large || (status === 400 && /image/i.test(error.message))))
    remedies.push(offer("Leave out the earlier images", { imageless: earlier }));
  if ((full || large) && skipped < earlier) {
    // Half of the exchanges that are still sent, so that the next messages find room, and their prefix in the cache.
    const more = 2 * Math.ceil((earlier - skipped) / 4);
    remedies.push(offer("Leave out the oldest messages", { skipped: skipped + more }));
  }

  const subject = remedies.length > 0 ? "This chat" : "This message";
  const cause = full
    ? `${subject} is longer than the model's context. `
    : large
      ? `${subject} and its files are more than the server takes in one request. `
      : "";
  notify(cause + error.message, remedies);
}
