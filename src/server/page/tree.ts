// A chat's messages as a tree, of which one branch is shown and sent.

import { contentOf } from "./attachments.ts";
import { type Chat, type Message, newId, saveChat } from "./store.ts";

const TITLE_LENGTH = 60;

export class Tree {
  constructor(
    readonly chat: Chat = { id: newId(), title: "", updated: 0, leaf: null, skipped: 0, imageless: 0 },
    private readonly messages: Message[] = [],
  ) {
    // An import or another tab may have added to the branch.
    if (chat.leaf) chat.leaf = this.endOf(chat.leaf);
  }

  /** The messages from the first to `leaf`. */
  branch(leaf = this.chat.leaf): Message[] {
    const byId = new Map<string | null, Message>(this.messages.map((message) => [message.id, message]));
    const branch: Message[] = [];
    for (let message = byId.get(leaf); message; message = byId.get(message.parent)) branch.push(message);
    return branch.reverse();
  }

  childrenOf(parent: string | null): Message[] {
    return this.messages.filter((message) => message.parent === parent);
  }

  /** A message that is not yet part of the tree. It is later than all that are, whatever the clock says. */
  draft(parent: Message | undefined, fields: Pick<Message, "role" | "text"> & Partial<Message>): Message {
    const created = Math.max(
      Date.now(),
      1 + (parent?.created ?? 0),
      1 + (this.messages.at(-1)?.created ?? 0),
    );
    return { files: [], ...fields, id: newId(), chat: this.chat.id, parent: parent?.id ?? null, created };
  }

  /** Stores messages that are new or have grown, and shows the branch of the last. */
  add(messages: readonly Message[]): Promise<void> {
    const { chat } = this;
    this.messages.push(...messages.filter((message) => !this.messages.includes(message)));
    const [{ text, files }] = this.messages;
    chat.title ||= [...(text.trim() || files[0].name).slice(0, 400).replace(/\s+/g, " ")]
      .slice(0, TITLE_LENGTH)
      .join("");
    chat.leaf = messages[messages.length - 1].id;
    chat.updated = Date.now();
    return saveChat(chat, messages);
  }

  /** Shows the latest branch through `message`. */
  choose(message: Message): Promise<void> {
    this.chat.leaf = this.endOf(message.id);
    return saveChat(this.chat);
  }

  /** A branch that ends in a question, as the API takes it. The question itself is always sent whole. */
  request(branch: readonly Message[]): object[] {
    const { skipped, imageless } = this.chat;
    const last = branch.length - 1;
    return branch
      .map(({ role, text, files, thinking }, i) => ({
        role,
        content: contentOf(text, files, i >= Math.min(imageless, last)),
        reasoning_content: thinking || undefined,
      }))
      .slice(Math.min(skipped, last));
  }

  private endOf(id: string): string {
    const latest = this.childrenOf(id).at(-1);
    return latest ? this.endOf(latest.id) : id;
  }
}
