// What OpenAI's three endpoints have in common.

import { z } from "zod";
import { parseExact } from "../../chat/exact-json.ts";
import type { ChosenLogprob, JsonObject, TokenLogprob, Tool } from "../../chat/types.ts";
import { AnyObject, Flag, optional, Text } from "../api/fields.ts";
import { parseBounded } from "../http/body.ts";
import type { Limits } from "../http/limits.ts";

export const FunctionTool = z.object({
  name: z.string().min(1),
  description: Text,
  parameters: optional(AnyObject),
  strict: Flag,
});

export function functionTool({ name, description, parameters, strict }: z.output<typeof FunctionTool>): Tool {
  return { name, description, parameters, strict };
}

export const ToolMode = z.enum(["auto", "none", "required"]);

export const PastArguments = optional(z.union([z.string(), AnyObject]));

/** A history may hold a call that was cut short or malformed. It is kept as text, so that it still renders. */
export function pastArguments(given: z.output<typeof PastArguments>, limits: Limits): JsonObject {
  if (typeof given !== "string") return given ?? {};
  if (given.trim() === "") return {};
  if (!given.trimStart().startsWith("{")) return { arguments: given };
  try {
    return AnyObject.parse(parseBounded(given, limits, parseExact));
  } catch {
    return { arguments: given };
  }
}

/** JSON has no -Infinity, and OpenAI writes -9999 for it. */
export function finite(logprob: number): number {
  return Math.max(logprob, -9999);
}

export function wireLogprob(chosen: ChosenLogprob) {
  const entry = ({ text, logprob, bytes }: TokenLogprob) => ({
    token: text,
    logprob: finite(logprob),
    bytes,
  });
  return { ...entry(chosen), top_logprobs: chosen.top.map(entry) };
}
