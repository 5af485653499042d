// How large a template's values are, and how large one step could make them.

/** More than any text that the prompter lets through. */
export const MAX_VALUE_SIZE = 2 ** 26;
/** What an item of a list or a dictionary counts for, beside its text. */
export const ITEM_SIZE = 64;
/** What a character counts for where the library takes a text apart. */
export const PIECE_SIZE = 16;

export interface Value {
  readonly type: string;
  readonly value: unknown;
  readonly builtins: ReadonlyMap<string, Value>;
}

const sizes = new WeakMap<Value, number>();
let namespacesSeen = 0;

/**
 * No less than the value's length when written out with an indent of 1, where a part that is shared counts each
 * time. Counting stops past the limit. Only what holds a namespace can change, so the rest is counted once.
 */
export function sizeOf(whole: Value): number {
  const { type, value } = whole;
  if (typeof value === "string") return value.length;
  if (!Array.isArray(value) && !(value instanceof Map)) return 0;
  const counted = sizes.get(whole);
  if (counted !== undefined) return counted;
  const before = namespacesSeen;
  if (type === "NamespaceValue") namespacesSeen++;
  let size = 0;
  for (const [key, item] of value.entries()) {
    const indented = sizeOf(item) * (typeof item.value === "string" ? 1 : 1 + 1 / ITEM_SIZE);
    size += ITEM_SIZE + (typeof key === "string" ? key.length : 0) + indented;
    if (size > MAX_VALUE_SIZE) break;
  }
  if (namespacesSeen === before) sizes.set(whole, size);
  return size;
}

/** A number is a width, a list is one of separators, and a flag may ask for escapes. */
function widest(args: readonly Value[]): number {
  const widths = args.map(({ value }) => {
    if (Array.isArray(value)) return widest(value);
    if (typeof value === "string") return value.length;
    return value === true ? PIECE_SIZE : typeof value === "number" ? value : 0;
  });
  return widths.reduce((most, width) => Math.max(most, width), 0);
}

/** At most how many pieces `part` cuts a text into. With no part, it is cut at white space. */
function pieces({ value: text }: Value, part: unknown): number {
  if (typeof text !== "string") return 0;
  if (typeof part !== "string") return text.length / 2 + 1;
  if (part === "") return text.length + 1;
  let count = 1;
  for (let at = text.indexOf(part); at >= 0; at = text.indexOf(part, at + part.length)) count++;
  return count;
}

type Growth = (operand: Value, args: readonly Value[]) => number;

/** The filters and methods whose result can be many times what they are given, and the most that each adds. */
const GROWTHS = new Map<unknown, Growth>([
  ["indent", (text, args) => pieces(text, "\n") * (ITEM_SIZE + widest(args))],
  ["join", ({ value }, args) => ((value as ArrayLike<unknown>)?.length ?? 0) * (PIECE_SIZE + widest(args))],
  ["replace", (text, [old, ...rest]) => pieces(text, old?.value) * (PIECE_SIZE + widest(rest.slice(0, 1)))],
  ["split", (text, [separator]) => pieces(text, separator?.value) * ITEM_SIZE],
  ["tojson", (operand, args) => sizeOf(operand) * widest(args)],
]);

export function growthOf(name: unknown): Growth | undefined {
  return GROWTHS.get(name);
}

export function checkSize(size: number): void {
  if (size > MAX_VALUE_SIZE) throw overLimit(`${MAX_VALUE_SIZE} characters in one value`);
}

export function overLimit(limit: string): Error {
  return new Error(`The chat template went over its limit of ${limit}.`);
}
