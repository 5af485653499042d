// A call that is written as JSON. It is gathered whole, so that what is passed on always parses.

import { isRawNumber, parseExact } from "../exact-json.ts";
import { isObject, LIMITS } from "../request.ts";
import type { JsonObject } from "../types.ts";
import { fromPython } from "./argument-value.ts";
import { MAYBE, spelt, tagAt } from "./call-tags.ts";

const NAME_KEYS = ["name", "function", "tool"];
const ARGUMENT_KEYS = ["arguments", "parameters", "args", "input"];
const BEGUN = /^\{\s*"name"\s*:\s*"([^"\\]+)"(?:\s*,\s*"arguments"\s*:\s*(.*))?/s;
/** Models that know the XML format mix it in: `{"name="f"` and `{"function=f"`. */
const MIXED = /^\{\s*"(?:name|function)=$/;
const MENDED = '{"name":"';

export class JsonCall {
  private json = "";
  private readonly owed: string[] = [];
  private inString = false;
  private escaped = false;
  private tooDeep = false;

  /** `name` is given if the JSON holds only the arguments. */
  constructor(private readonly name: string | undefined) {}

  /** Takes `used` characters of `text`. It has `ended` at its last brace, or at a tag outside a string. */
  read(text: string): { used: number; ended: boolean } {
    for (let at = 0; at < text.length; at++) {
      const character = text[at];
      const tag = character === "<" ? tagAt(text, at) : undefined;
      if (tag === MAYBE || tag?.kind === "cut" || (tag?.kind === "end" && this.inString))
        return { used: at, ended: false };
      if (tag && !this.inString) {
        // At the end of the turn, only the outermost brace may be missing: anything more could be a cut value.
        if (tag.kind !== "end" || (this.owed.length === 1 && /\}\s*$/.test(this.json)))
          this.json += this.owed.toReversed().join("");
        return { used: at, ended: true };
      }
      this.add(character);
      if (this.owed.length === 0) return { used: at + 1, ended: true };
    }
    return { used: text.length, ended: false };
  }

  /** The call, once it has ended. Undefined if the JSON is not one. */
  parsed(): { name: string; json: string } | undefined {
    const json = spelt(this.json);
    const value = this.tooDeep ? undefined : (objectOf(json) ?? objectOf(fromPython(json)));
    if (!value) return undefined;
    if (this.name !== undefined) return { name: this.name, json: JSON.stringify(value) };
    const call = isObject(value.function) ? value.function : value;
    const nameKey = NAME_KEYS.find((key) => typeof call[key] === "string");
    if (nameKey === undefined) return undefined;
    const { [nameKey]: name, ...rest } = call;
    const key = ARGUMENT_KEYS.find((each) => each in rest);
    const given = key === undefined ? rest : (rest[key] ?? {});
    const values = typeof given === "string" ? objectOf(given || "{}") : given;
    return isPlain(values) ? { name: String(name), json: JSON.stringify(values) } : undefined;
  }

  /** As much as is known of a call that was cut off. */
  begun(): { name: string; json: string } | undefined {
    const json = spelt(this.json);
    if (this.name !== undefined) return { name: this.name, json };
    const [, name, values = ""] = BEGUN.exec(json) ?? [];
    return name === undefined ? undefined : { name, json: values };
  }

  private add(character: string): void {
    const { owed } = this;
    if (character === "=" && this.json.length < 32 && MIXED.test(`${this.json}=`)) {
      this.json = MENDED;
      return;
    }
    if (character === '"' && this.json === MENDED) return;
    // JSON has no raw line ends in a string, but a model that copies a file writes them.
    this.json +=
      this.inString && !this.escaped && character < " " ? JSON.stringify(character).slice(1, -1) : character;
    if (this.escaped) this.escaped = false;
    else if (character === '"') this.inString = !this.inString;
    else if (this.inString) this.escaped = character === "\\";
    else if (character === "}" || character === "]") owed.pop();
    else if (character === "{" || character === "[") owed.push(character === "{" ? "}" : "]");
    this.tooDeep ||= owed.length > LIMITS.nesting;
  }
}

function isPlain(value: unknown): value is JsonObject {
  return isObject(value) && !isRawNumber(value);
}

function objectOf(json: string): JsonObject | undefined {
  try {
    const value = parseExact(json);
    return isPlain(value) ? value : undefined;
  } catch {
    return undefined;
  }
}
