import type { Rules } from "../rules.ts";
import { callEvent, type Emit } from "./answer.ts";
import { CallReader } from "./call-reader.ts";

interface DraftCall {
  readonly name: string;
  json: string;
  whole: boolean;
}

/**
 * Turns the text of the think block into `thinking` events. A call in a thought may be a mere draft, so it is
 * made only if the turn ends with no answer. Until that is known, calls at the thought's end are held back.
 */
export class Thought {
  private readonly reader: CallReader | undefined;
  /** The last run of calls. */
  private drafts: DraftCall[] = [];
  /** The text of `drafts`, unless more thinking has followed them. */
  private held = "";
  /** Spaces, which are markup at both ends of a thought. */
  private gap = "";
  private begun = false;

  constructor(
    private readonly rules: Rules,
    private readonly emit: Emit,
  ) {
    if (rules.tools.size === 0 || rules.forcedCall) return;
    let draft: DraftCall;
    this.reader = new CallReader(rules.tools, {
      text: (text) => this.addText(text),
      markup: (text) => {
        this.held += text;
      },
      call: (name) => {
        if (this.held === "") this.drafts = [];
        draft = { name, json: "", whole: false };
        this.drafts.push(draft);
      },
      arguments: (json) => {
        draft.json += json;
      },
      callEnd: (whole) => {
        draft.whole = whole && rules.tools.has(draft.name);
      },
    });
  }

  get hasCalls(): boolean {
    return this.drafts.some(({ whole }) => whole);
  }

  push(text: string): void {
    if (this.reader) this.reader.push(text);
    else this.addText(text);
  }

  /** No more text will come. If the model `ended` its turn, a call may lack its closing tags. */
  close(ended: boolean): void {
    this.reader?.finish(ended);
  }

  /** What was held back is thinking after all. */
  release(): void {
    const { held } = this;
    this.held = "";
    this.send(held);
  }

  makeCalls(): void {
    const calls = this.drafts.filter(({ whole }) => whole);
    this.held = "";
    for (const { name, json } of this.rules.calls === "one" ? calls.slice(0, 1) : calls) {
      this.emit(callEvent(name));
      this.emit({ type: "arguments", json });
      this.emit({ type: "callEnd" });
    }
  }

  private addText(text: string): void {
    if (this.held !== "" && text.trim() === "") {
      this.held += text;
      return;
    }
    this.release();
    this.send(text);
  }

  private send(more: string): void {
    const kept = more.trimEnd();
    if (kept === "") {
      this.gap += more;
      return;
    }
    const text = this.gap + kept;
    this.emit({ type: "thinking", text: this.begun ? text : text.replace(/^\n+/, "") });
    this.gap = more.slice(kept.length);
    this.begun = true;
  }
}
