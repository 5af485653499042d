import type { Chunk, Message, Timings } from "./client.ts";
import { copyButton, element } from "./dom.ts";
import { MarkdownView } from "./markdown.ts";

interface Mark {
  readonly ms: number;
  readonly tokens: number;
}

function describeSoFar(first: Mark | undefined, latest: Mark | undefined): string[] {
  if (!first || !latest || latest.ms === first.ms) return [];
  const rate = (1000 * (latest.tokens - first.tokens)) / (latest.ms - first.ms);
  return [`${rate.toFixed(0)} tok/s`, `${latest.tokens} tokens`];
}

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
  /** The time and the token count at the first output, and at the latest. */
  private first: Mark | undefined;
  private latest: Mark | undefined;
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
      this.latest = { ms: performance.now(), tokens: timings.predicted_n };
      this.first ??= this.latest;
      if (thinking) this.thoughtMs = this.latest.ms - this.first.ms;
    }
    if (choice.finish_reason) this.timings = timings;
    if (choice.finish_reason === "length") this.note = "cut off by the context limit";
    this.thinking += thinking;
    this.text += content;
  }

  paint(): void {
    const { thinking, text, timings, live } = this;
    this.fold.hidden = !thinking;
    this.summary.textContent =
      live && !text ? "Thinking…" : `Thought for ${(this.thoughtMs / 1000).toFixed(1)} s`;
    this.thought.appendData(thinking.slice(this.thought.length));
    this.answer.show(text);
    const facts = timings ? describe(timings) : describeSoFar(this.first, this.latest);
    if (this.first || !live) this.speed.textContent = [...facts, this.note].filter(Boolean).join(" · ");
  }

  /** Gives the reply as a message, unless nothing of it came. */
  finish(ending: { stopped: boolean; error?: string }): Message | undefined {
    this.live = false;
    if (ending.stopped) this.note = "Stopped";
    this.error.textContent = ending.error ?? "";
    this.root.ariaBusy = "false";
    this.paint();
    if (this.text) this.status.append(copyButton(() => this.text));
    return this.first
      ? { role: "assistant", content: this.text, reasoning_content: this.thinking }
      : undefined;
  }
}
