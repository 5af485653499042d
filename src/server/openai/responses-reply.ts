import type { ReplyEvent, Usage } from "../../chat/types.ts";
import { namedFrame, newId, unixTime, type Writer } from "../api/api.ts";
import { timingsOf } from "../api/timings.ts";
import type { Failure } from "../http/failure.ts";
import {
  CallItem,
  type Emit,
  type Item,
  MessageItem,
  ReasoningItem,
  type Status,
} from "./responses-items.ts";
import type { Toolbox } from "./responses-tools.ts";

interface Asked {
  /** The request's settings, which a response repeats. */
  readonly settings: object;
  readonly toolbox: Toolbox;
  readonly summarise: boolean;
  readonly hidesThinking: boolean;
  /** Called when the response is finished, with the items that a later one goes on from. */
  keep(id: string, response: object, output: readonly object[]): void;
}

function wireUsage({ prompt, cached, generated, reasoning }: Usage) {
  return {
    input_tokens: prompt,
    input_tokens_details: { cached_tokens: cached, cache_write_tokens: 0 },
    output_tokens: generated,
    output_tokens_details: { reasoning_tokens: reasoning },
    total_tokens: prompt + generated,
  };
}

export class ResponseWriter implements Writer {
  private readonly head = { id: newId("resp_"), object: "response", created_at: unixTime() };
  private readonly output: object[] = [];
  private item: Item | undefined;
  private status: Status | "failed" = "in_progress";
  private usage: Usage | undefined;
  private error: object | null = null;
  private sequence = 0;
  private unsent = "";

  constructor(private readonly asked: Asked) {}

  open(): string {
    return this.announce("created") + this.announce("in_progress");
  }

  /** Codex's idle timer ignores comments, so this is a real event. */
  keepAlive(): string {
    return this.announce("in_progress");
  }

  write(event: ReplyEvent): string {
    const { item, asked, aboutItem } = this;
    switch (event.type) {
      case "thinking": {
        if (asked.hidesThinking) break;
        const open = item instanceof ReasoningItem ? item : this.begin(new ReasoningItem(asked.summarise));
        open.extend(aboutItem, event.text);
        break;
      }
      case "text":
        (item instanceof MessageItem ? item : this.begin(new MessageItem())).extend(
          aboutItem,
          event.text,
          event.logprobs,
        );
        break;
      case "call":
        this.begin(new CallItem(event.id, asked.toolbox.find(event.name)));
        break;
      case "arguments":
        item?.extend(aboutItem, event.json);
        break;
      case "callEnd":
        this.end("completed");
        break;
      case "finish":
        this.status = event.reason === "length" ? "incomplete" : "completed";
        this.usage = event.usage;
        // Agents run a call as soon as it is done, so one that was cut short never is.
        if (item instanceof CallItem) {
          this.output.push(item.wire("incomplete"));
          this.item = undefined;
        } else this.end(this.status);
        asked.keep(
          this.head.id,
          this.whole(),
          item instanceof CallItem ? this.output.slice(0, -1) : this.output,
        );
    }
    return this.flush();
  }

  close(): string {
    return this.announce(this.status);
  }

  /** Codex reads the first event. OpenAI's packages throw only for the second. */
  fail(failure: Failure): string {
    const error = failure.openai;
    this.status = "failed";
    this.error = { code: error.code ?? "invalid_prompt", message: error.message };
    const failed = this.announce("failed");
    return (
      failed + namedFrame("error", { ...this.error, param: null, error, sequence_number: this.sequence++ })
    );
  }

  whole(): object {
    const { status, usage, item } = this;
    return {
      ...this.head,
      ...this.asked.settings,
      status,
      completed_at: status === "completed" ? unixTime() : null,
      error: this.error,
      incomplete_details: status === "incomplete" ? { reason: "max_output_tokens" } : null,
      output: item ? [...this.output, item.wire("in_progress")] : this.output,
      access_programs: null,
      background: false,
      usage: usage && wireUsage(usage),
      timings: usage && timingsOf(usage),
    };
  }

  private begin(item: Item): Item {
    this.end("completed");
    this.item = item;
    this.emit("output_item.added", { output_index: this.output.length, item: item.wire("in_progress") });
    item.begin(this.aboutItem);
    return item;
  }

  private end(status: Status): void {
    if (!this.item) return;
    this.item.end(this.aboutItem);
    const item = this.item.wire(status);
    this.emit("output_item.done", { output_index: this.output.push(item) - 1, item });
    this.item = undefined;
  }

  private readonly aboutItem: Emit = (name, fields) =>
    this.emit(name, { item_id: this.item?.id, output_index: this.output.length, ...fields });

  private emit(name: string, fields: object): void {
    this.unsent += namedFrame(`response.${name}`, { sequence_number: this.sequence++, ...fields });
  }

  private announce(name: string): string {
    this.emit(name, { response: this.whole() });
    return this.flush();
  }

  private flush(): string {
    const text = this.unsent;
    this.unsent = "";
    return text;
  }
}
