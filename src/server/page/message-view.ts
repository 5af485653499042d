import { attachmentView } from "./attachments.ts";
import type { Progress, Timings } from "./client.ts";
import { button, count, element, extend, isSendKey } from "./dom.ts";
import { MarkdownView } from "./markdown.ts";
import type { Message } from "./store.ts";

function describe(timings: Timings): string[] {
  const { cache_n: cached, draft_n: drafts } = timings;
  return [
    `${timings.predicted_per_second.toFixed(1)} tok/s`,
    `${count(timings.predicted_n)} tokens`,
    `prompt ${count(timings.prompt_n + cached)}${cached ? ` (${count(cached)} cached)` : ""}`,
    drafts ? `${Math.round((100 * timings.draft_n_accepted) / drafts)}% of drafts accepted` : "",
  ];
}

export class MessageView {
  readonly actions = element("span", { className: "actions" });
  readonly root: HTMLElement;
  private readonly body: HTMLElement;
  private readonly summary = element("summary");
  private readonly thought = new Text();
  private readonly fold = element("details", { className: "thinking", hidden: true }, [
    this.summary,
    element("div", { dir: "auto" }, [this.thought]),
  ]);
  private readonly answer = new MarkdownView();
  private readonly bar = element("progress", { hidden: true, ariaLabel: "Prefill" });
  private readonly speed = element("span", { className: "speed" });

  constructor(readonly message: Message) {
    const { role, files, text, model = "" } = message;
    const asks = role === "user";
    this.body = asks
      ? element("div", { className: "user", dir: "auto" }, [...files.map(attachmentView), text])
      : element("div", {}, [this.fold, this.answer.root]);
    this.speed.title = model;
    const status = element("div", { className: "status" }, [
      ...(asks ? [] : [this.bar, this.speed]),
      this.actions,
    ]);
    const names = asks
      ? { className: "question", ariaLabel: "You" }
      : { className: "reply", ariaLabel: model };
    this.root = element("article", names, [this.body, status]);
    if (!asks) this.paint(false);
  }

  /** Shows the wait for the first token. Without `progress`, the request is still on its way or in the queue. */
  wait(progress?: Progress): void {
    this.root.ariaBusy = "true";
    this.bar.hidden = false;
    this.speed.textContent = "Waiting for the server…";
    if (!progress) return;
    const { total, cache, processed, time_ms: ms } = progress;
    Object.assign(this.bar, { max: total, value: processed });
    const left = processed > cache ? (ms * (total - processed)) / (processed - cache) / 1000 : 0;
    const rest = left >= 1 ? `, ${Math.round(left)} s left` : "";
    this.speed.textContent = `Reading the prompt: ${count(processed)} of ${count(total)} tokens${rest}`;
  }

  paint(growing: boolean): void {
    const { thinking = "", thoughtMs = 0, text, timings, note } = this.message;
    this.root.ariaBusy = String(growing);
    this.bar.hidden = true;
    this.fold.hidden = !thinking;
    this.summary.textContent =
      growing && !text ? "Thinking…" : `Thought for ${(thoughtMs / 1000).toFixed(1)} s`;
    extend(this.thought, thinking);
    this.answer.show(text, growing);
    const facts = [...(timings ? describe(timings) : []), growing ? "" : note];
    this.speed.textContent = facts.filter(Boolean).join(" · ");
  }

  /** Opens the text for editing. It stays open until `save` says that the new text was taken. */
  edit(save: (text: string) => Promise<boolean>): void {
    const box = element("textarea", { value: this.message.text, dir: "auto", ariaLabel: "Edit the message" });
    const close = () => {
      editor.replaceWith(this.body);
      this.actions.querySelector<HTMLElement>("[aria-label=Edit]")?.focus();
    };
    const submit = async () => {
      if ((box.value.trim() || this.message.files.length > 0) && (await save(box.value))) close();
    };
    const label = this.message.role === "user" ? "Send" : "Save";
    const editor = element("div", { className: "editor" }, [
      box,
      button("Cancel", close),
      button(label, submit),
    ]);
    box.onkeydown = (event) => {
      if (event.key === "Escape") close();
      if (!isSendKey(event)) return;
      event.preventDefault();
      submit();
    };
    this.body.replaceWith(editor);
    box.focus();
  }
}
