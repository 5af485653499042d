import type { Rules } from "../rules.ts";
import { callEvent, type Emit } from "./answer.ts";
import { CallReader, type CallSink } from "./call-reader.ts";

/**
 * Turns the text of the think block into `thinking` events. A call in a thought may be a mere idea, so it is made
 * only if it ends the thought and the turn then ends with no answer. Until that is known, it is held back.
 */
export class Thought {
  private readonly reader: CallReader | undefined;
  /** Spaces, which are markup at both ends of a thought. */
  private gap = "";
  private begun = false;
  private calls = 0;

  constructor(
    rules: Rules,
    private readonly emit: Emit,
  ) {
    if (rules.tools.size === 0 || rules.forcedCall) return;
    const wanted = () => rules.calls !== "one" || this.calls === 0;
    const sink: CallSink = {
      text: (text) => this.send(text),
      call: (name) => wanted() && emit(callEvent(name)),
      arguments: (json) => wanted() && emit({ type: "arguments", json }),
      callEnd: () => {
        if (wanted()) emit({ type: "callEnd" });
        this.calls++;
      },
    };
    this.reader = new CallReader(rules, sink, true);
  }

  get hasCalls(): boolean {
    return this.reader?.hasPendingCalls ?? false;
  }

  push(text: string): void {
    if (this.reader) this.reader.push(text);
    else this.send(text);
  }

  /** No more text will come. If the model `ended` its turn, a call may lack its closing tags. */
  close(ended: boolean): void {
    this.reader?.finish(ended);
  }

  /** What was held back is thinking after all. */
  release(): void {
    this.reader?.rejectPending();
  }

  makeCalls(): void {
    this.reader?.confirmPending();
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
