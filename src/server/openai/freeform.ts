// OpenAI's custom tools take free text. The model knows only functions, so it sees one with a single string.

import { z } from "zod";
import { wholeMatch } from "../../chat/grammar/dialects.ts";
import { LARK_KEYWORD } from "../../chat/grammar/specs.ts";
import type { Tool } from "../../chat/types.ts";
import { optional, Text } from "../api/fields.ts";

const Grammar = z.object({ syntax: optional(z.enum(["lark", "regex"])), definition: Text });

export const Freeform = z.object({
  name: z.string().min(1),
  description: Text,
  format: optional(Grammar.extend({ grammar: optional(Grammar) })),
});

export function freeformTool({ name, description, format }: z.output<typeof Freeform>): Tool {
  const { syntax, definition } = format?.grammar ?? format ?? {};
  const pattern = syntax === "regex" && definition ? wholeMatch(definition) : undefined;
  const lark = syntax === "regex" ? undefined : definition;
  const form = lark ? ", which must follow this Lark grammar." : ".";
  const input = { type: "string", description: `The tool's raw input${form}`, pattern, [LARK_KEYWORD]: lark };
  const parameters = { type: "object", properties: { input }, required: ["input"] };
  return { name, description, parameters, strict: Boolean(definition) };
}

/** Takes the text out of `{"input":"..."}` while that is still arriving. */
export class FreeformInput {
  private pending = "";
  private inside = false;

  push(json: string): string {
    this.pending += json;
    if (!this.inside) {
      const opening = /^\s*\{\s*"[^"]*"\s*:\s*"/.exec(this.pending);
      if (!opening) return "";
      this.inside = true;
      this.pending = this.pending.slice(opening[0].length);
    }
    const { pending } = this;
    let end = 0;
    while (end < pending.length && pending[end] !== '"') {
      const length = pending[end] !== "\\" ? 1 : pending[end + 1] === "u" ? 6 : 2;
      if (end + length > pending.length) break;
      end += length;
    }
    this.pending = pending.slice(end);
    return JSON.parse(`"${pending.slice(0, end)}"`);
  }

  /** If the arguments did not start with a string, the tool gets them as they are. */
  end(): string {
    return this.inside || this.pending === "{}" ? "" : this.pending;
  }
}
