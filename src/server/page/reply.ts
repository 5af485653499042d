import type { Chunk, Message, Timings } from "./client.ts";
import { copyButton, element } from "./dom.ts";
import { MarkdownView } from "./markdown.ts";

function describe(timings: Timings): string[] {
  const { cache_n: cached, draft_n: drafts } = timings;
  return [
    `${timings.predicted_per_second.toFixed(1)} tok/s`,
    `${timings.predicted_n} tokens`,
    `prompt ${timings.prompt_n + cached}${cached ? ` (${cached} cached)` : ""}`,
    drafts ? `${Math.round((100 * timings.draft_n_accepted) / drafts)}% of drafts kept` : "",
  ];
}

/** One reply as it arrives. `paint` shows what `take` has gathered. */
export class ReplyView {
  private thinking = "";
  private text = "";
  private pieces = 0;
  private firstAt = 0;
  private thoughtMs = 0;
  private timings: Timings | undefined;
  private note = "";
  private live = true;

  private readonly summary = element("summary");
  private readonly thought = new Text();
  private readonly fold = element("details", { className: "thinking", hidden: true }, [
    this.summary,
    element("div", { dir: "auto" }, [this.thought]),
  ]);
  private readonly answer = new MarkdownView();
  private readonly error = element("p", { className: "error", role: "alert" });
  private readonly speed = element("span", { className: "speed" }, ["Reading the prompt…"]);
  private readonly status = element("div", { className: "status" }, [this.speed]);
  readonly root = element("article", { ariaBusy: "true" }, [
    this.fold,
    this.answer.root,
    this.error,
    this.status,
  ]);

  take({ choices: [choice], timings }: Chunk): void {
    const { content = "", reasoning_content: thinking = "" } = choice.delta;
    if (content || thinking) {
      this.firstAt ||= performance.now();
      this.pieces++;
    }
    if (thinking) this.thoughtMs = performance.now() - this.firstAt;
    if (choice.finish_reason === "length") this.note = "cut off by the context limit";
    this.thinking += thinking;
    this.text += content;
    this.timings = timings;
  }

  paint(): void {
    const { thinking, text, timings, live } = this;
    this.fold.hidden = !thinking;
    this.summary.textContent =
      live && !text ? "Thinking…" : `Thought for ${(this.thoughtMs / 1000).toFixed(1)} s`;
    this.thought.appendData(thinking.slice(this.thought.length));
    this.answer.show(text);
    // A piece is one token, except where a character or a stop string spans several.
    const rate = (1000 * (this.pieces - 1)) / (performance.now() - this.firstAt);
    const running = live && this.pieces > 1 ? [`≈ ${rate.toFixed(0)} tok/s`] : [];
    this.speed.textContent = [...(timings ? describe(timings) : running), this.note]
      .filter(Boolean)
      .join(" · ");
  }

  /** Gives the reply as a message, unless nothing of it came. */
  finish(ending: { stopped: boolean; error?: string }): Message | undefined {
    this.live = false;
    if (ending.stopped) this.note = "Stopped";
    this.error.textContent = ending.error ?? "";
    this.root.ariaBusy = "false";
    this.paint();
    if (this.text) this.status.append(copyButton(() => this.text));
    return this.pieces
      ? { role: "assistant", content: this.text, reasoning_content: this.thinking }
      : undefined;
  }
}
