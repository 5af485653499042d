// The request fields that the APIs share. Clients send null for "not set", and fields that we have no use for.

import { z } from "zod";
import { EFFORTS, type Effort, type ReplyOptions } from "../../chat/types.ts";

export function optional<T extends z.ZodType>(schema: T) {
  return schema.nullish().transform((value) => value ?? undefined);
}

/** A field that cannot be honoured, unless it is empty. */
export function unsupported(remedy: string) {
  const empty = (value: unknown) => !value || (typeof value === "object" && Object.keys(value).length === 0);
  return z.unknown().refine(empty, `That is not supported. ${remedy}`).optional();
}

/** One of `kinds` by its `type`, or `{ type: "other", kind }` for a type that is not among them. */
export function orOther<const T extends readonly [Kind, ...Kind[]]>(...kinds: T) {
  const known = new Set(kinds.flatMap((kind) => [...kind.shape.type.values]));
  return z.preprocess(
    (value) => {
      const type = (value as { type?: unknown } | null)?.type;
      return typeof type === "string" && !known.has(type) ? { type: "other", kind: type } : value;
    },
    z.discriminatedUnion("type", [...kinds, z.object({ type: z.literal("other"), kind: z.string() })]),
  );
}

type Kind = z.ZodObject<{ type: z.ZodLiteral<string> }>;

/** Gives an object the `type` that its API lets clients leave out. */
export function typedAs<T extends z.ZodType>(type: string, schema: T) {
  const untyped = (value: unknown) =>
    typeof value === "object" && value && !(value as { type?: unknown }).type;
  return z.preprocess((value) => (untyped(value) ? { ...(value as object), type } : value), schema);
}

export const AnyObject = z.record(z.string(), z.unknown());
export const Flag = optional(z.boolean());
export const Text = optional(z.string());
export const EffortName = optional(z.enum(EFFORTS));
export const Alternatives = optional(z.int().min(0).max(20));

/** -1 is how llama.cpp's clients say "no limit". */
export const TokenLimit = optional(z.union([z.int().min(1), z.literal(-1).transform(() => undefined)]));
export const Stop = optional(z.union([z.string().transform((text) => [text]), z.array(z.string())]));
const Budget = optional(z.union([z.int().min(0), z.literal(-1).transform(() => undefined)]));

export const MAX_MODEL_NAME = 1024;

export const Common = z.object({
  model: optional(z.string().max(MAX_MODEL_NAME)),
  stream: Flag,
  temperature: optional(z.number().min(0).max(100)),
  top_p: optional(z.number().min(0).max(1)),
  top_k: optional(z.int32().min(-1)),
  min_p: optional(z.number().min(0).max(1)),
  presence_penalty: optional(z.number().min(-100).max(100)),
  frequency_penalty: optional(z.number().min(-100).max(100)),
  repetition_penalty: optional(z.number().min(0.01).max(100)),
  repeat_penalty: optional(z.number().min(0.01).max(100)),
  seed: optional(z.number().refine(Number.isInteger, "Give a whole number")),
  ignore_eos: Flag,
  cache_salt: Text,
  logit_bias: unsupported("To constrain the answer, give a JSON schema"),
});

/** Other servers' switches, which the three chat APIs take beside their own. */
export const Thinking = z.object({
  enable_thinking: Flag,
  thinking_budget: Budget,
  chat_template_kwargs: optional(
    z.object({ enable_thinking: Flag, reasoning_effort: EffortName, thinking_budget: Budget }),
  ),
});

/** Each `choice` of one request gets a seed of its own. */
export function replyOptions(body: z.output<typeof Common> & { stop?: string[] }, choice = 0): ReplyOptions {
  const sampling = {
    temperature: body.temperature,
    topP: body.top_p,
    topK: body.top_k === -1 ? 0 : body.top_k,
    minP: body.min_p,
    presencePenalty: body.presence_penalty,
    frequencyPenalty: body.frequency_penalty,
    repetitionPenalty: body.repetition_penalty ?? body.repeat_penalty,
    seed: body.seed === undefined || body.seed === -1 ? undefined : (body.seed % 2 ** 52) + choice,
  };
  return {
    sampling: Object.fromEntries(Object.entries(sampling).filter(([, value]) => value !== undefined)),
    stop: body.stop?.filter(Boolean),
    ignoreEnd: body.ignore_eos,
    cacheSalt: body.cache_salt,
  };
}

/** A switch that is off beats any effort. `byDefault` is for a request that says nothing of thinking. */
export function thinkingOptions(
  body: z.output<typeof Thinking>,
  asked: { effort?: Effort; budget?: number },
  byDefault?: Effort,
) {
  const kwargs = body.chat_template_kwargs;
  const enabled = kwargs?.enable_thinking ?? body.enable_thinking;
  const thinkingBudget = asked.budget ?? body.thinking_budget ?? kwargs?.thinking_budget;
  const effort =
    asked.effort ?? kwargs?.reasoning_effort ?? (enabled || thinkingBudget ? undefined : byDefault);
  return { effort: enabled === false ? "none" : effort, thinkingBudget };
}
