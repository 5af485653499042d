// One chat on the page: its branch as views, and the reply that it may be receiving.

import type { Attachment } from "./attachments.ts";
import { type Chunk, streamReply } from "./client.ts";
import { button, byId, copyButton, element, notify } from "./dom.ts";
import { MessageView } from "./message-view.ts";
import { follow, scrollToEnd } from "./scroll.ts";
import { requestSettings } from "./settings.ts";
import { type Message, saveChat } from "./store.ts";
import type { Tree } from "./tree.ts";

/** Painting shares the machine with the model, so it waits this long, or this many times its own cost. */
const PAINT = { ms: 50, rest: 6 };
const SAVE_MS = 1000;

/** A request that got no answer, and a way to make it again. */
export interface Attempt {
  readonly branch: readonly Message[];
  retry(): void;
}

export interface ThreadListener {
  /** The chat was stored, or a reply began or ended. */
  changed(): void;
  failed(error: Error, thread: Thread, attempt?: Attempt): void;
}

function absorb(reply: Message, { choices: [choice], timings }: Chunk, elapsedMs: number): void {
  const { content = "", reasoning_content: thinking = "" } = choice.delta;
  reply.text += content;
  if (thinking) Object.assign(reply, { thinking: (reply.thinking ?? "") + thinking, thoughtMs: elapsedMs });
  reply.timings = timings ?? reply.timings;
  if (choice.finish_reason)
    reply.note = choice.finish_reason === "length" ? "Cut off by the token limit or the context" : undefined;
}

export class Thread {
  readonly root = element("div", { className: "thread" });
  private views = new Map<Message, MessageView>();
  private running: { readonly stop: AbortController; readonly ended: Promise<unknown> } | undefined;

  constructor(
    readonly tree: Tree,
    private readonly listener: ThreadListener,
  ) {
    this.show();
  }

  get busy(): boolean {
    return this.running !== undefined;
  }

  async stop(): Promise<void> {
    this.running?.stop.abort();
    await this.running?.ended;
  }

  /** Resolves at the first token, or with false if none came. In that case the chat is as it was. */
  ask(text: string, files: readonly Attachment[], retry: () => void): Promise<boolean> {
    const branch = this.tree.branch();
    return this.answer([...branch, this.tree.draft(branch.at(-1), { role: "user", text, files })], retry);
  }

  /** Changes how much of the chat's start is sent. */
  async leaveOut(counts: { skipped?: number; imageless?: number }): Promise<void> {
    Object.assign(this.tree.chat, counts);
    this.show();
    await saveChat(this.tree.chat);
  }

  private show(branch = this.tree.branch()): void {
    const { skipped, imageless } = this.tree.chat;
    this.views = new Map(
      branch.map((message) => [message, this.views.get(message) ?? new MessageView(message)]),
    );
    const roots = [...this.views.values()].map((view, i) => {
      view.actions.replaceChildren(...this.actionsOf(view, branch.slice(0, i)));
      view.root.classList.toggle("skipped", i < skipped);
      view.root.classList.toggle("imageless", i < imageless);
      return view.root;
    });
    const cut = Math.max(skipped, imageless);
    if (cut > 0) {
      const restore = button("Send it all again", () => this.leaveOut({ skipped: 0, imageless: 0 }));
      roots.splice(
        cut,
        0,
        element("p", { className: "cut" }, ["What is dimmed above is not sent. ", restore]),
      );
    }
    // A node that is put back loses its focus and its scroll position, so those that stay are left alone.
    for (const child of [...this.root.children]) if (!roots.includes(child as HTMLElement)) child.remove();
    for (const [i, root] of roots.entries())
      if (this.root.children[i] !== root) this.root.insertBefore(root, this.root.children[i]);
  }

  private actionsOf(view: MessageView, before: readonly Message[]): HTMLElement[] {
    const { message } = view;
    const copy = copyButton(() => message.text);
    if (this.busy) return [copy];
    const regenerate = () => this.answer(before, regenerate);
    const save = async (text: string): Promise<boolean> => {
      if (this.busy) return false;
      const { role, files, thinking, thoughtMs, model } = message;
      if (role === "user")
        return this.answer([...before, this.tree.draft(before.at(-1), { role, text, files })], () =>
          save(text),
        );
      await this.tree.add([
        this.tree.draft(before.at(-1), { role, text, thinking, thoughtMs, model, note: "Edited" }),
      ]);
      this.show();
      byId("text").focus();
      return true;
    };
    return [
      ...this.pager(message),
      copy,
      button("Edit", () => view.edit(save)),
      ...(message.role === "assistant" ? [button("Regenerate", regenerate)] : []),
    ];
  }

  private pager(message: Message): HTMLElement[] {
    const versions = this.tree.childrenOf(message.parent);
    if (versions.length < 2) return [];
    const at = versions.indexOf(message);
    const turn = (label: string, name: string, step: number) => {
      const other = versions[(at + step + versions.length) % versions.length];
      const choose = () => {
        this.tree.choose(other);
        this.show();
        this.views.get(other)?.actions.querySelector<HTMLElement>(`[aria-label="${name}"]`)?.focus();
      };
      return button(label, choose, name);
    };
    const place = `${at + 1}/${versions.length}`;
    return [
      element("span", { className: "pager" }, [
        turn("‹", "Previous version", -1),
        place,
        turn("›", "Next version", 1),
      ]),
    ];
  }

  private answer(branch: readonly Message[], retry: () => void): Promise<boolean> {
    if (this.busy) return Promise.resolve(false);
    const began = Promise.withResolvers<boolean>();
    const [stop, ending] = [new AbortController(), Promise.withResolvers<void>()];
    this.running = { stop, ended: ending.promise };
    notify();
    this.listener.changed();
    byId("text").focus();
    let answered = false;
    const onFirstToken = () => {
      answered = true;
      began.resolve(true);
    };
    this.receive(branch, stop.signal, onFirstToken)
      .catch((error: Error) => this.listener.failed(error, this, answered ? undefined : { branch, retry }))
      .finally(() => {
        this.running = undefined;
        follow(() => this.show());
        began.resolve(false);
        ending.resolve();
        this.listener.changed();
      });
    return began.promise;
  }

  private async receive(
    branch: readonly Message[],
    signal: AbortSignal,
    onFirstToken: () => void,
  ): Promise<void> {
    const { tree } = this;
    const question = branch[branch.length - 1];
    const request = requestSettings(tree.request(branch));
    // The note is what a reader finds if the page or the connection is lost in mid-reply.
    const reply = tree.draft(question, {
      role: "assistant",
      text: "",
      model: request.model,
      note: "Interrupted",
    });
    const view = new MessageView(reply);
    this.views.set(reply, view);
    view.wait();
    this.show([...branch, reply]);
    scrollToEnd();

    const save = () => tree.add([reply]);
    let firstToken: number | undefined;
    let [nextPaint, paintMs, saved] = [0, 0, 0];
    const paint = () => {
      const start = performance.now();
      follow(() => view.paint(true));
      [nextPaint, paintMs] = [0, performance.now() - start];
      if (start - saved < SAVE_MS) return;
      saved = start;
      save();
    };
    try {
      for await (const chunk of streamReply(request, signal)) {
        absorb(reply, chunk, firstToken === undefined ? 0 : performance.now() - firstToken);
        if (chunk.prompt_progress) view.wait(chunk.prompt_progress);
        if (!reply.text && !reply.thinking && !chunk.choices[0].finish_reason) continue;
        if (firstToken === undefined) {
          firstToken = saved = performance.now();
          tree.add([question, reply]).then(() => this.listener.changed());
          addEventListener("pagehide", save);
          onFirstToken();
        }
        nextPaint ||= setTimeout(paint, Math.max(PAINT.ms, PAINT.rest * paintMs));
      }
    } catch (error) {
      if (!signal.aborted) throw error;
      reply.note = "Stopped";
    } finally {
      clearTimeout(nextPaint);
      removeEventListener("pagehide", save);
      follow(() => view.paint(false));
      if (firstToken !== undefined) await save();
    }
  }
}
