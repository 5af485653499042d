// Chats as files: JSON, which keeps everything and can be imported, and Markdown for reading.

import { type Attachment, contentOf, textOf } from "./attachments.ts";
import { element } from "./dom.ts";
import { CHATS_VERSION, type Chat, listChats, loadChat, type Message, saveChat } from "./store.ts";

const FORMAT = "mlxfast-chats";
const MAX_BYTES = 500e6;

type Entry = { readonly chat: Chat; readonly messages: readonly Message[] };

function download(name: string, text: string): void {
  const href = URL.createObjectURL(new Blob([text]));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

export async function exportAll(): Promise<void> {
  const chats = await Promise.all((await listChats()).map(({ id }) => loadChat(id)));
  download(`${FORMAT}.json`, JSON.stringify({ format: FORMAT, version: CHATS_VERSION, chats }));
}

export function exportMarkdown({ title }: Chat, messages: readonly Message[]): void {
  const sections = messages.map(
    ({ role, model = "Assistant", text, files }) =>
      `## ${role === "user" ? "You" : model}\n\n${contentOf(text, files, false)}\n`,
  );
  download(`${title}.md`, [`# ${title}\n`, ...sections].join("\n"));
}

const areStrings = (...values: unknown[]): boolean => values.every((value) => typeof value === "string");

function isAttachment(file: Attachment): boolean {
  if (file.type === "text") return areStrings(file.name, file.text);
  return file.type === "image" && areStrings(file.name) && /^data:image\/(png|jpeg|webp);/.test(file.url);
}

/** A parent must come before its children, which also rules out a cycle. */
function isEntry({ chat, messages }: Entry): boolean {
  const known = new Set<string | null>([null]);
  const isMessage = ({ id, chat: owner, parent, role, created, text, thinking = "", files }: Message) =>
    areStrings(id, text, thinking) &&
    owner === chat.id &&
    ["user", "assistant"].includes(role) &&
    Number.isFinite(created) &&
    files.every(isAttachment) &&
    known.has(parent) &&
    !known.has(id) &&
    known.add(id);
  return (
    areStrings(chat.id, chat.title) &&
    [chat.updated, chat.skipped, chat.imageless].every(Number.isFinite) &&
    messages.every(isMessage) &&
    known.has(chat.leaf)
  );
}

function entriesOf(text: string, name: string): Entry[] {
  let later = false;
  try {
    const { format, version, chats } = JSON.parse(text);
    later = format === FORMAT && version > CHATS_VERSION;
    if (format === FORMAT && version === CHATS_VERSION && chats.every(isEntry)) return chats;
  } catch {}
  throw new Error(
    later
      ? `${name} was exported by a later mlxfast. Upgrade the server to import it.`
      : `${name} is not a file from "Export all", or is damaged. Nothing was imported.`,
  );
}

/** Adds the chats and messages that are not here yet, and changes none that are. */
export async function importAll(file: File): Promise<void> {
  if (file.size > MAX_BYTES) throw new Error(`${file.name} is over the limit of ${MAX_BYTES / 1e6} MB.`);
  for (const { chat, messages } of entriesOf(await textOf(file), file.name)) {
    const present = await loadChat(chat.id);
    const known = new Set(present?.messages.map(({ id }) => id));
    await saveChat(
      present?.chat ?? chat,
      messages.filter(({ id }) => !known.has(id)),
    );
  }
}
