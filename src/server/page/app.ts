import { apiKey, fetchModel, type Message, Refusal, streamReply } from "./client.ts";
import { byId, element } from "./dom.ts";
import { Tray } from "./images.ts";
import { ReplyView } from "./reply.ts";

/** Painting lexes the whole answer, and shares the machine with the model. */
const PAINT_MS = 50;

const log = byId("log");
const scroller = byId("scroller");
const notice = byId("notice");
const composer = byId<HTMLFormElement>("composer");
const input = byId<HTMLTextAreaElement>("text");
const files = byId<HTMLInputElement>("files");
const dialog = byId<HTMLDialogElement>("key-dialog");
const tray = new Tray(byId("tray"));

let history: Message[] = [];
let running: AbortController | undefined;

function report(error: Error): void {
  if (error instanceof Refusal && error.status === 401) {
    byId("key-note").textContent = apiKey.get() ? "That key was refused." : "";
    byId("key-button").hidden = false;
    dialog.showModal();
  } else notice.textContent = error.message;
}

async function connect(): Promise<void> {
  const model = await fetchModel();
  const drafter = model.drafter === "none" ? "no drafter" : `drafter ${model.drafter}`;
  const context = `${model.context.toLocaleString("en")} tokens of context`;
  byId("model").textContent = model.name;
  const precision = `${model.precision} precision${model.kvBits === 8 ? ", 8-bit KV" : ""}`;
  byId("facts").textContent = [model.device, precision, drafter, context].join(" · ");
  byId("synthetic").hidden = !model.synthetic;
  byId("attach").hidden = !model.vision;
  dialog.close();
  input.focus();
}

/** Makes a change, and follows it down unless the reader has scrolled away. */
function following<T>(change: () => T): T {
  const atEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  const result = change();
  if (atEnd) scroller.scrollTop = scroller.scrollHeight;
  return result;
}

function setRunning(controller: AbortController | undefined): void {
  running = controller;
  byId("send").hidden = controller !== undefined;
  byId("stop").hidden = controller === undefined;
}

async function receive(messages: Message[], view: ReplyView, signal: AbortSignal): Promise<void> {
  let nextPaint: number | undefined;
  try {
    for await (const chunk of streamReply(messages, byId<HTMLSelectElement>("effort").value, signal)) {
      view.take(chunk);
      nextPaint ??= setTimeout(() => {
        nextPaint = undefined;
        following(() => view.paint());
      }, PAINT_MS);
    }
  } finally {
    clearTimeout(nextPaint);
  }
}

async function ask(text: string, images: string[]): Promise<void> {
  const parts = [...images.map((url) => ({ type: "image_url", image_url: { url } })), { type: "text", text }];
  const question: Message = { role: "user", content: images.length > 0 ? parts : text };
  const thumbnails = images.map((src) => element("img", { src, alt: "Attached image" }));
  const bubble = element("div", { className: "user", dir: "auto" }, [...thumbnails, text]);
  const view = new ReplyView();
  const controller = new AbortController();
  const chat = history;
  log.append(bubble, view.root);
  scroller.scrollTop = scroller.scrollHeight;

  setRunning(controller);
  const failure = await receive([...chat, question], view, controller.signal).catch((error: Error) => error);
  setRunning(undefined);

  const stopped = controller.signal.aborted;
  const error = stopped ? undefined : failure;
  const answer = following(() => view.finish({ stopped, error: error?.message }));
  if (answer || !error) {
    chat.push(question, ...(answer ? [answer] : []));
    return;
  }
  // The message goes back to the box, to be mended and sent again.
  bubble.remove();
  view.root.remove();
  input.value = [text, input.value].filter(Boolean).join("\n");
  for (const url of images) tray.add(url);
  report(error);
}

function attach(list: FileList | null | undefined, event: Event): void {
  if (!list?.length) return;
  event.preventDefault();
  notice.textContent = "";
  if (byId("attach").hidden)
    notice.textContent = "This model was loaded without vision, so it cannot read images.";
  else tray.attach([...list]).catch(report);
}

composer.onsubmit = (event) => {
  event.preventDefault();
  if (running) return;
  const text = input.value;
  const images = tray.take();
  if (!text.trim() && images.length === 0) return;
  input.value = "";
  notice.textContent = "";
  ask(text, images);
};
input.onkeydown = (event) => {
  if (event.key === "Escape") running?.abort();
  // Enter also confirms a word in an input method.
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  composer.requestSubmit();
};
input.onpaste = (event) => {
  // Office programs put an image of the text beside the text itself.
  if (!event.clipboardData?.types.includes("text/rtf")) attach(event.clipboardData?.files, event);
};
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => attach(event.dataTransfer?.files, event);
files.onchange = (event) => {
  attach(files.files, event);
  files.value = "";
};
byId("attach").onclick = () => files.click();
byId("stop").onclick = () => running?.abort();
byId("clear").onclick = () => {
  running?.abort();
  history = [];
  log.replaceChildren();
  notice.textContent = "";
  input.focus();
};
byId("key-button").onclick = () => dialog.showModal();
byId("key-form").onsubmit = (event) => {
  event.preventDefault();
  apiKey.set(byId<HTMLInputElement>("key").value.trim());
  connect().catch(report);
};

connect().catch(report);
