// The model writes every argument as bare text. Its schema says which JSON value that stands for.

import { type ParameterType, typeOf } from "./tool-schema.ts";

const NULLS = /^(null|None)$/;
/** A quoted string of either kind, or one of Python's constants. */
const PYTHON = /"(?:[^"\\]|\\.)*"|'((?:[^'\\]|\\.)*)'|\b(?:True|False|None)\b/gs;
const CONSTANTS: Record<string, string> = { True: "true", False: "false", None: "null" };
/** A value that is longer than this is not a spelling of null. */
const LONGEST_NULL = 16;

/** Whether a value that is already this long can only be a string, and so can be streamed. */
export function isSurelyString({ types }: ParameterType, length: number): boolean {
  return (
    types.includes("string") &&
    types.every((type) => type === "string" || (type === "null" && length > LONGEST_NULL))
  );
}

/** The value as JSON, or undefined if it is to be left out. Text that fits no allowed type stays a string. */
export function typedJson(text: string, { types, itemTypes, required }: ParameterType): string | undefined {
  const bare = text.trim();
  const open = types.every((type) => type === "null");
  const takesText = open || types.includes("string");
  if (NULLS.test(bare) && types.includes("null")) return "null";
  if (!takesText && types.includes("boolean") && /^(true|false)$/i.test(bare)) return bare.toLowerCase();
  if (!takesText && (bare === "" || NULLS.test(bare)))
    return required && types.includes("null") ? "null" : undefined;

  for (const json of takesText ? [bare] : [bare, fromPython(bare), withoutPadding(bare)]) {
    const value = parse(json);
    const type = typeOf(value);
    if (typeof value === "number") {
      const number = numberJson(json, value, open ? ["number"] : types);
      if (number !== undefined) return number;
    } else if (value !== undefined && type !== "string" && (open || types.includes(type))) {
      return json;
    }
  }
  return (!takesText && types.includes("array") && arrayOfLines(bare, itemTypes)) || JSON.stringify(text);
}

/** The digits are kept as they were written, since a double would lose some. */
function numberJson(json: string, value: number, types: readonly string[]): string | undefined {
  if (!types.includes("number") && !(types.includes("integer") && Number.isInteger(value))) return undefined;
  // A client's parser would read the version `1.10` as 1.1.
  if (types.includes("string")) return String(value) === json || /^-?\d+$/.test(json) ? json : undefined;
  // Clients read `3.0` and `1e3` as no integer.
  if (/^-?\d+(\.0+)?$/.test(json)) return json.split(".")[0];
  if (!Number.isFinite(value)) return undefined;
  return types.includes("number") ? json : String(value);
}

/** An array that was written a piece to a line. A piece is an item, or an array of them. */
function arrayOfLines(text: string, itemTypes: readonly string[]): string | undefined {
  const lines = text
    .split("\n")
    .map((line) => line.trim().replace(/,$/, ""))
    .filter(Boolean);
  const pieces = lines.map((line) => (parse(line) === undefined ? fromPython(line) : line));
  const values = pieces.map(parse);
  if (lines.length < 2 || values.includes(undefined)) return undefined;
  const items = pieces.map((piece, i) => {
    const value = values[i];
    const isItem = !Array.isArray(value) || (itemTypes.includes("array") && !value.some(Array.isArray));
    return isItem ? piece : piece.slice(1, -1).trim();
  });
  return `[${items.filter(Boolean).join(", ")}]`;
}

function parse(json: string): unknown {
  try {
    return JSON.parse(json);
  } catch {
    return undefined;
  }
}

export function fromPython(text: string): string {
  return text.replace(PYTHON, (found, quoted?: string) => {
    if (quoted === undefined) return CONSTANTS[found] ?? found;
    return `"${quoted.replace(/\\.|"/gs, (escaped) => ({ '"': '\\"', "\\'": "'" })[escaped] ?? escaped)}"`;
  });
}

/** `+5`, `007` and `"5"` are numbers where the schema takes nothing else. */
function withoutPadding(text: string): string {
  return text.replace(/^"(.*)"$/, "$1").replace(/^\+?(-?)0*(?=\d)/, "$1");
}
