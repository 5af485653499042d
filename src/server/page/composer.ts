// The message box and its files. What is in it, or is still waiting for its first token, survives a reload.

import { type Attachment, readAttachment } from "./attachments.ts";
import { byId, element, isSendKey, notify } from "./dom.ts";
import { chosenModel } from "./settings.ts";
import { draftFiles } from "./store.ts";

const KEY = "mlxfast.v1.draft";
const DOUBLE_TAP_MS = 400;

interface Draft {
  readonly text: string;
  readonly files: readonly Attachment[];
}

export interface ComposerListener {
  /** Resolves with whether an answer began. If not, the message comes back to the box. */
  send(draft: Draft): Promise<boolean>;
  stop(): void;
}

export class Composer {
  private readonly box = byId<HTMLTextAreaElement>("text");
  private files: readonly Attachment[] = [];
  private readonly sent = new Set<Draft>();
  /** Files that are being read. A message waits for them. */
  private reading: Promise<unknown>;
  private busy = false;
  private lastTap = Number.NEGATIVE_INFINITY;

  constructor(private readonly listener: ComposerListener) {
    const { box } = this;
    const picker = byId<HTMLInputElement>("files");
    // Each tab keeps its own draft, and a new tab begins with the latest.
    box.value ||= sessionStorage.getItem(KEY) ?? localStorage.getItem(KEY) ?? "";
    this.reading = draftFiles.get().then(
      (files) => this.setFiles(files),
      (error: Error) => notify(error.message),
    );
    box.oninput = () => this.keepText();
    box.onkeydown = (event) => {
      if (event.key === "Escape") listener.stop();
      if (!isSendKey(event)) return;
      event.preventDefault();
      this.submit();
    };
    box.onpaste = (event) => {
      // Office programs put an image of the text beside the text itself.
      if (!event.clipboardData?.types.includes("text/rtf")) this.attach(event.clipboardData?.files, event);
    };
    document.ondragover = (event) => event.preventDefault();
    document.ondrop = (event) => this.attach(event.dataTransfer?.files, event);
    picker.onchange = (event) => {
      this.attach(picker.files, event);
      picker.value = "";
    };
    byId("attach").onclick = () => picker.click();
    byId("send").onclick = (event) => this.press(event, () => this.submit());
    byId("stop").onclick = (event) => this.press(event, () => listener.stop());
  }

  setBusy(busy: boolean): void {
    if (["send", "stop"].includes(document.activeElement?.id ?? "") && busy !== this.busy) this.box.focus();
    this.busy = busy;
    byId("send").hidden = busy;
    byId("stop").hidden = !busy;
  }

  async submit(): Promise<void> {
    await this.reading;
    const draft = { text: this.box.value, files: this.files };
    if (this.busy || (!draft.text.trim() && draft.files.length === 0)) return;
    this.sent.add(draft);
    this.box.value = "";
    this.setFiles([]);
    const answered = await this.listener.send(draft);
    this.sent.delete(draft);
    if (!answered) this.box.value = [draft.text, this.box.value].filter(Boolean).join("\n");
    this.setFiles([...(answered ? [] : draft.files), ...this.files]);
    this.keepText();
  }

  /** Send and Stop take each other's place, so the second half of a double click would undo the first. */
  private press(event: PointerEvent, action: () => void): void {
    const again = event.detail > 1 || event.timeStamp - this.lastTap < DOUBLE_TAP_MS;
    if (event.pointerType === "touch") this.lastTap = event.timeStamp;
    this.box.focus();
    if (!again) action();
  }

  private keepText(): void {
    const text = [...[...this.sent].map((draft) => draft.text), this.box.value].filter(Boolean).join("\n");
    try {
      for (const storage of [sessionStorage, localStorage]) storage.setItem(KEY, text);
    } catch {
      notify("This draft is too long to be kept over a reload. Attach it as a file.");
    }
  }

  private setFiles(files: readonly Attachment[]): void {
    this.files = files;
    const chips = files.map((file) => {
      const onclick = () => {
        this.setFiles(this.files.filter((other) => other !== file));
        this.box.focus();
      };
      const face =
        file.type === "image" ? element("img", { src: file.url, alt: "" }) : element("span", {}, [file.name]);
      return element("button", { type: "button", ariaLabel: `Remove ${file.name}`, onclick }, [face]);
    });
    byId("tray").replaceChildren(...chips);
    draftFiles.set([...[...this.sent].flatMap((draft) => draft.files), ...files]);
  }

  private attach(list: FileList | null | undefined, event: Event): void {
    if (!list?.length) return;
    event.preventDefault();
    const chosen = [...list];
    this.reading = this.reading.then(async () => {
      const faults: string[] = [];
      for (const file of chosen) await this.add(file).catch((error: Error) => faults.push(error.message));
      notify(faults.join(" "));
    });
  }

  private async add(file: File): Promise<void> {
    const attachment = await readAttachment(file);
    if (attachment.type === "image" && chosenModel()?.mlxfast?.vision === false)
      throw new Error(`This model was loaded without vision, so it cannot read ${file.name}.`);
    this.setFiles([...this.files, attachment]);
  }
}
