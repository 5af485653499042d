import type { ReplyEvent, Usage } from "../chat/types.ts";

const NOTHING = { generated: 0, reasoning: 0, drafted: 0, accepted: 0, prefillMs: 0, decodeMs: 0 };

/** A reply's usage. The engine's own comes only at the finish, so until then it is read off the events. */
export class Tally {
  usage: Usage | undefined;
  finished = false;
  private began = 0;

  note(event: ReplyEvent, generated: number): void {
    const { usage } = this;
    if (event.type === "start") {
      this.began = performance.now();
      this.usage = { ...NOTHING, prompt: event.prompt, cached: event.cached };
    } else if (event.type === "finish") {
      this.usage = event.usage;
      this.finished = true;
    } else if (usage) {
      const elapsed = performance.now() - this.began;
      const prefillMs = usage.prefillMs || elapsed;
      const reasoning = event.type === "thinking" ? generated : usage.reasoning;
      this.usage = { ...usage, generated, reasoning, prefillMs, decodeMs: elapsed - prefillMs };
    }
  }
}
