// Chats, in the browser's IndexedDB. Each message is a record that names its parent, so an edit, a new answer or a
// second tab adds a branch and overwrites nothing. Files are apart, so that listing and searching do not load them.

import { type DBSchema, openDB } from "idb";
import type { Attachment } from "./attachments.ts";
import type { Timings } from "./client.ts";

/** Of the database, and of exported files. */
export const CHATS_VERSION = 1;

export interface Chat {
  readonly id: string;
  title: string;
  /** Milliseconds since 1970. */
  updated: number;
  /** The last message of the branch that is shown. */
  leaf: string | null;
  /** How many messages at the start are not sent, and how many are sent without their images. */
  skipped: number;
  imageless: number;
}

export interface Message {
  readonly id: string;
  readonly chat: string;
  readonly parent: string | null;
  readonly role: "user" | "assistant";
  readonly created: number;
  text: string;
  files: readonly Attachment[];
  thinking?: string;
  thoughtMs?: number;
  model?: string;
  timings?: Timings;
  /** How a reply ended, if not by itself. */
  note?: string;
}

interface Schema extends DBSchema {
  chats: { key: string; value: Chat };
  messages: { key: string; value: Omit<Message, "files">; indexes: { chat: string } };
  /** By the id of their message. */
  files: { key: string; value: readonly Attachment[] };
}

const STORES = ["chats", "messages", "files"] as const;
const DRAFT = "draft";

const database = openDB<Schema>("mlxfast", CHATS_VERSION, {
  upgrade(db) {
    db.createObjectStore("chats", { keyPath: "id" });
    db.createObjectStore("messages", { keyPath: "id" }).createIndex("chat", "chat");
    db.createObjectStore("files");
  },
}).catch((cause: Error) => {
  throw new Error(
    cause.name === "VersionError"
      ? "This browser's chats were stored by a later mlxfast. Upgrade the server to open them."
      : `This browser cannot store chats (${cause.message}). Allow this site to keep data.`,
  );
});

/** `crypto.randomUUID` is missing on plain http. */
export function newId(): string {
  return crypto.getRandomValues(new BigUint64Array(2)).reduce((id, part) => id + part.toString(36), "");
}

/** The latest first. With a `query`, those that have all of its words. */
export async function listChats(query = ""): Promise<Chat[]> {
  const db = await database;
  const chats = (await db.getAll("chats")).sort((a, b) => b.updated - a.updated);
  const words = (query.match(/\S+/g) ?? []).map((word) => word.toLowerCase());
  if (words.length === 0) return chats;
  const messages = Map.groupBy(await db.getAll("messages"), ({ chat }) => chat);
  return chats.filter(({ id, title }) => {
    const texts = [title, ...(messages.get(id) ?? []).map(({ text }) => text)].join("\n").toLowerCase();
    return words.every((word) => texts.includes(word));
  });
}

/** The messages are in the order in which they were written. */
export async function loadChat(id: string): Promise<{ chat: Chat; messages: Message[] } | undefined> {
  const db = await database;
  const [chat, stored] = await Promise.all([db.get("chats", id), db.getAllFromIndex("messages", "chat", id)]);
  const messages = await Promise.all(
    stored.map(async (message) => ({ ...message, files: (await db.get("files", message.id)) ?? [] })),
  );
  return chat && { chat, messages: messages.sort((a, b) => a.created - b.created) };
}

export async function saveChat(chat: Chat, messages: readonly Message[] = []): Promise<void> {
  const transaction = (await database).transaction(STORES, "readwrite");
  const writes = [transaction.objectStore("chats").put(chat)];
  for (const { files, ...message } of messages) {
    writes.push(transaction.objectStore("messages").put(message));
    if (files.length > 0) writes.push(transaction.objectStore("files").put(files, message.id));
  }
  // Otherwise a page that is being left would take the write with it.
  transaction.commit();
  await Promise.all([...writes, transaction.done]).catch((cause: Error) => {
    throw new Error(
      `The chat could not be stored (${cause.name}). Export and delete some chats to make room.`,
    );
  });
}

export async function deleteChat(id: string): Promise<void> {
  const transaction = (await database).transaction(STORES, "readwrite");
  const messages = transaction.objectStore("messages");
  for (const message of await messages.index("chat").getAllKeys(id)) {
    messages.delete(message);
    transaction.objectStore("files").delete(message);
  }
  transaction.objectStore("chats").delete(id);
  await transaction.done;
}

export const draftFiles = {
  get: async () => (await (await database).get("files", DRAFT)) ?? [],
  set: async (files: readonly Attachment[]) => (await database).put("files", files, DRAFT),
};
