import type { Rules } from "../rules.ts";
import type { ChosenLogprob, ReplyEvent } from "../types.ts";
import { CallReader } from "./call-reader.ts";
import { StopStrings } from "./stop-strings.ts";

export type Emit = (event: ReplyEvent) => void;

export function callEvent(name: string): ReplyEvent {
  return { type: "call", id: `call_${crypto.getRandomValues(Buffer.alloc(12)).toString("hex")}`, name };
}

/** Turns the text after the thought into `text` events and calls. */
export class Answer {
  /** Calls that are complete. */
  calls = 0;
  /** Whether anything but spaces has been read. */
  begun = false;
  private readonly stops: StopStrings;
  private reader: CallReader | undefined;
  /** Spaces that are markup if a call follows them, and text if not. */
  private gap = "";
  /** Blank lines are markup at the start of an answer and after a call. */
  private atStart: boolean;
  /** Those of the tokens whose text has not been sent. */
  logprobs: ChosenLogprob[] = [];

  constructor(
    private readonly rules: Rules,
    private readonly emit: Emit,
  ) {
    this.stops = new StopStrings(rules.stop);
    this.atStart = rules.opening !== "text";
    if (rules.tools.size === 0) return;
    this.reader = new CallReader(rules, {
      text: (text) => this.addText(text),
      call: (name) => this.beginCall(name),
      arguments: (json) => this.done || emit({ type: "arguments", json }),
      callEnd: () => this.endCall(),
    });
  }

  /** The stop string that was met. */
  get stop(): string | undefined {
    return this.stops.met;
  }

  get callStart(): string {
    return this.reader?.callStart ?? "";
  }

  /** Whether nothing more is wanted. */
  get done(): boolean {
    return this.stops.met !== undefined || (this.rules.calls === "one" && this.calls > 0);
  }

  /** From here on, call markup and blank lines are text. */
  takeAsText(): void {
    this.reader = undefined;
    this.atStart = false;
  }

  push(text: string, logprob?: ChosenLogprob): void {
    this.begun ||= text.trim() !== "";
    if (logprob && !(this.atStart && /^\n+$/.test(text))) this.logprobs.push(logprob);
    if (this.reader) this.reader.push(text);
    else this.addText(text);
  }

  /** False if a call was cut. */
  finish(ended: boolean): boolean {
    if (this.done) return true;
    const whole = this.reader?.finish(ended) ?? true;
    if (ended) this.reader?.confirmPending();
    else this.reader?.rejectPending();
    if (!this.atStart) this.send(this.stops.push(this.gap) + this.stops.flush());
    return whole;
  }

  private addText(more: string): void {
    const kept = this.reader || this.atStart ? more.trimEnd().length : more.length;
    if (kept === 0) {
      this.gap += more;
      return;
    }
    const text = this.gap + more.slice(0, kept);
    const start = this.atStart ? text.lastIndexOf("\n", text.length - text.trimStart().length) + 1 : 0;
    this.gap = "";
    this.atStart = false;
    if (!this.done) this.send(this.stops.push(text.slice(start)));
    if (kept < more.length) this.addText(more.slice(kept));
  }

  private send(text: string): void {
    if (text === "") return;
    const { logprobs } = this;
    this.logprobs = [];
    this.emit(logprobs.length === 0 ? { type: "text", text } : { type: "text", text, logprobs });
  }

  private beginCall(name: string): void {
    if (this.done) return;
    this.logprobs = [];
    this.send(this.stops.flush());
    this.gap = "";
    this.atStart = true;
    this.emit(callEvent(name));
  }

  private endCall(): void {
    if (this.done) return;
    this.logprobs = [];
    this.calls++;
    this.emit({ type: "callEnd" });
  }
}
