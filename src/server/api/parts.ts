import type { Part } from "../../chat/types.ts";
import { Failure } from "../http/failure.ts";

export function textPart(text: string): Part {
  return { type: "text", text };
}

/**
 * A sound or a stored file. A person who sends one is told. What a tool returned stays in an agent's
 * history, where a refusal would end the session, so the model is told instead.
 */
export function unreadablePart(kind: string, fromTool: boolean): Part {
  if (fromTool) return textPart(`[Left out: ${kind} content, which this model cannot read.]`);
  throw new Failure(
    400,
    `This model cannot read ${kind.slice(0, 80)} content. Send text, or the bytes of an image or a PDF.`,
  );
}
