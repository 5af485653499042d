// Renders a conversation with the model's own template, one turn at a time. A turn's text is what it adds after
// a stand-in user message. So turns can be cached, and can come in orders that the template would refuse.

import { EngineError, messageOf } from "../../util/errors.ts";
import { badRequest } from "../request.ts";
import type { Effort, Part, Tool } from "../types.ts";
import type { AssistantTurn, Turn } from "./history.ts";
import { BoundedTemplate } from "./jinja.ts";

const TEMPLATE_EFFORTS: Record<Effort, string | undefined> = {
  none: undefined,
  minimal: "low",
  low: "low",
  medium: "medium",
  high: "xhigh",
  xhigh: "xhigh",
  max: "xhigh",
};

/** A noncharacter. After a `<` from outside, it keeps that `<` from opening a marker. */
const GUARD = "\uFDD0";
const STAND_IN = { role: "user", content: "?" };
const CUT = "\uFDD1";

export interface Head {
  readonly system: string;
  readonly tools: readonly Tool[];
  readonly effort: Effort | undefined;
}

/** Rendered text, once its markers are found, as the caller wrote it. */
export function unguarded(text: string): string {
  return text.replaceAll(`<${GUARD}`, "<");
}

export class ChatTemplate {
  private readonly template: BoundedTemplate;
  private readonly standIn: string;
  private readonly openers: readonly [string, string];

  constructor(source: string) {
    try {
      this.template = new BoundedTemplate(source);
      this.standIn = this.render({ messages: [STAND_IN], enable_thinking: false });
      if (!this.standIn.includes(STAND_IN.content)) throw new Error("It leaves out what the user wrote.");
      const prompt = { messages: [STAND_IN], add_generation_prompt: true };
      const thinking = this.render({ ...prompt, enable_thinking: true });
      this.openers = [
        this.afterStandIn(this.render({ ...prompt, enable_thinking: false })),
        this.afterStandIn(thinking.slice(thinking.indexOf(this.standIn))),
      ];
    } catch (cause) {
      const message = `The model's chat template does not work: ${messageOf(cause)} Fetch the model again.`;
      throw new EngineError("bad_checkpoint", message, { cause });
    }
  }

  /** The template's output for its own variables. What it raises is a `bad_request`. */
  render(variables: Record<string, unknown>): string {
    try {
      return this.template.render(variables);
    } catch (error) {
      throw badRequest(messageOf(error));
    }
  }

  /** All that comes before the first turn. */
  head({ system, tools, effort }: Head): string {
    const described = tools.map(({ name, description, parameters }) => ({
      type: "function",
      function: { name, description, parameters },
    }));
    const text = this.render({
      messages: [...(system === "" ? [] : [{ role: "system", content: guard(system) }]), STAND_IN],
      ...(tools.length > 0 && { tools: JSON.parse(guard(JSON.stringify(described))) }),
      ...(effort && effort !== "none" && { reasoning_effort: TEMPLATE_EFFORTS[effort] }),
      enable_thinking: effort !== "none",
    });
    if (!text.endsWith(this.standIn)) throw notByTurns();
    return text.slice(0, -this.standIn.length);
  }

  turn(turn: Turn): string {
    switch (turn.role) {
      case "system":
        return this.head({ system: turn.text, tools: [], effort: "none" });
      case "user":
        return this.added([{ role: "user", content: contentOf(turn.parts) }]);
      case "tool":
        return this.added(turn.results.map(({ parts }) => ({ role: "tool", content: contentOf(parts) })));
      case "assistant":
        return this.added([assistantMessage(turn)]);
    }
  }

  /** The start of the model's turn. */
  opener(thinking: boolean): string {
    return this.openers[Number(thinking)];
  }

  /** The model's turn as far as the end of its text or of its thought, trailing spaces included. */
  unfinished(turn: AssistantTurn, within: "text" | "reasoning"): string {
    const text = this.turn({ ...turn, [within]: turn[within] + CUT });
    if (text.includes(CUT)) return text.slice(0, text.lastIndexOf(CUT));
    throw badRequest(
      `The chat template leaves out the assistant's ${within}, so it cannot be continued. Ask for a new reply.`,
    );
  }

  private added(messages: readonly object[]): string {
    return this.afterStandIn(this.render({ messages: [STAND_IN, ...messages], enable_thinking: false }));
  }

  private afterStandIn(text: string): string {
    if (!text.startsWith(this.standIn)) throw notByTurns();
    return text.slice(this.standIn.length);
  }
}

function notByTurns(): EngineError {
  return new EngineError(
    "unsupported_model",
    "The chat template changes a turn when others are added. Use the template that came with the model.",
  );
}

function guard(text: string): string {
  return text.replaceAll("<", `<${GUARD}`);
}

function contentOf(parts: readonly Part[]): object[] {
  return parts.map((part) =>
    part.type === "text" ? { ...part, text: guard(part.text) } : { type: "image" },
  );
}

/** The model's own words keep their think and tool tags as tokens. Turn and image markers all begin with `<|`. */
function assistantMessage({ text, reasoning, calls }: AssistantTurn): object {
  const message = {
    role: "assistant",
    content: text,
    reasoning_content: reasoning,
    tool_calls: calls.map((call) => ({
      type: "function",
      function: { name: call.name, arguments: call.arguments },
    })),
  };
  return JSON.parse(JSON.stringify(message).replace(/<(?=[|\uFDD0])/g, `<${GUARD}`));
}
