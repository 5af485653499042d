// The many ways in which clients switch thinking, set its effort and budget, and keep earlier thoughts.

import { z } from "zod";
import { type ChatRequest, EFFORTS, type Effort } from "../../chat/types.ts";
import { EffortName, Flag, optional, Text, TokenLimit, unsupported } from "./fields.ts";

const Budget = optional(z.union([z.int().min(0), z.literal(-1).transform(() => undefined)]));

export const Reasoning = z.object({
  effort: EffortName,
  max_tokens: TokenLimit,
  enabled: Flag,
  exclude: Flag,
  context: optional(z.enum(["auto", "current_turn", "all_turns"])),
  mode: optional(z.literal("standard", "That is not supported. Use a higher effort")),
  experimental: unsupported("Use an effort or a thinking budget"),
});

/** The three chat APIs all take each other's fields, and those of vLLM, llama.cpp and Ollama. */
export const Thinking = z.object({
  enable_thinking: Flag,
  think: optional(z.union([z.boolean(), z.enum(EFFORTS)])),
  thinking: optional(
    z.union([
      z.object({
        type: z.enum(["enabled", "adaptive", "between_tools", "disabled"]),
        budget_tokens: optional(z.int().min(0)),
        display: Text,
        clear_thinking: Flag,
      }),
      z.boolean(),
    ]),
  ),
  reasoning: optional(Reasoning),
  reasoning_effort: EffortName,
  thinking_budget: Budget,
  thinking_token_budget: Budget,
  thinking_budget_tokens: Budget,
  reasoning_budget: Budget,
  preserve_thinking: Flag,
  include_reasoning: Flag,
  chat_template_kwargs: optional(
    z.object({
      enable_thinking: Flag,
      thinking: Flag,
      reasoning_effort: EffortName,
      thinking_budget: Budget,
      preserve_thinking: Flag,
      clear_thinking: Flag,
      add_vision_id: unsupported("Number the images in your own text"),
    }),
  ),
});

type Thinking = z.output<typeof Thinking>;

/**
 * A switch that is off beats any effort. `own` is the effort in a field that only this API has, and `byDefault` is for
 * a request that says nothing of thinking.
 */
export function thinkingOptions(
  body: Thinking,
  own?: Effort,
  byDefault?: Effort,
): Pick<ChatRequest, "effort" | "thinkingBudget" | "preserveThinking"> {
  const { chat_template_kwargs: kwargs, think, reasoning } = body;
  const block = typeof body.thinking === "object" ? body.thinking : undefined;
  const switches = [
    kwargs?.enable_thinking ?? body.enable_thinking,
    kwargs?.thinking,
    reasoning?.enabled,
    block ? block.type !== "disabled" : body.thinking,
    think,
  ];
  const thinkingBudget =
    block?.budget_tokens ??
    reasoning?.max_tokens ??
    body.thinking_budget ??
    body.thinking_token_budget ??
    body.thinking_budget_tokens ??
    body.reasoning_budget ??
    kwargs?.thinking_budget;
  const asked = own ?? body.reasoning_effort ?? reasoning?.effort ?? kwargs?.reasoning_effort;
  const effort =
    asked ??
    (typeof think === "string" ? think : switches.some(Boolean) || thinkingBudget ? undefined : byDefault);
  const clear = kwargs?.clear_thinking ?? block?.clear_thinking;
  const context = reasoning?.context === "auto" ? undefined : reasoning?.context;
  return {
    effort: switches.includes(false) ? "none" : effort,
    thinkingBudget,
    preserveThinking:
      kwargs?.preserve_thinking ??
      body.preserve_thinking ??
      (clear === undefined ? context && context === "all_turns" : !clear),
  };
}

/** Whether the client wants the answer without the thinking that led to it. */
export function hidesThinking({ include_reasoning: include, reasoning, thinking }: Thinking): boolean {
  return (
    include === false ||
    reasoning?.exclude === true ||
    (typeof thinking === "object" && thinking.display === "omitted")
  );
}
