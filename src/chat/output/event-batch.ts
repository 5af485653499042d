import type { ChosenLogprob, ReplyEvent } from "../types.ts";

/** Events that wait to be read. Neighbours of one kind are joined, so a batch is no larger than its text. */
export class EventBatch {
  private events: ReplyEvent[] = [];
  /** Those of the last event, which this batch may add to. */
  private logprobs: ChosenLogprob[] = [];

  get empty(): boolean {
    return this.events.length === 0;
  }

  add(event: ReplyEvent): void {
    const last = this.events.at(-1)?.type === event.type ? this.events.pop() : undefined;
    if (event.type === "text") {
      if (!last) this.logprobs = [];
      for (const logprob of event.logprobs ?? []) this.logprobs.push(logprob);
      const text = last?.type === "text" ? last.text + event.text : event.text;
      this.events.push({ type: "text", text, ...(this.logprobs.length > 0 && { logprobs: this.logprobs }) });
    } else if (last?.type === "thinking" && event.type === "thinking") {
      this.events.push({ type: "thinking", text: last.text + event.text });
    } else if (last?.type === "arguments" && event.type === "arguments") {
      this.events.push({ type: "arguments", json: last.json + event.json });
    } else {
      this.events.push(event);
    }
  }

  take(): ReplyEvent[] {
    const { events } = this;
    this.events = [];
    return events;
  }
}
