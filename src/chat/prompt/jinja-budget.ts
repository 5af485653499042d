// What one render may make. Sizes are in characters, so a template is refused at the same step on every machine.

/** What an item of a list or a dictionary counts for, beside its text. A step of the program counts the same. */
export const ITEM_SIZE = 64;
/** The limits are a fixed allowance, and a multiple of what the template is given. */
export const ONE_VALUE = { base: 2 ** 21, multiple: 8, most: 2 ** 26 };
export const ALL_VALUES = { base: 2 ** 25, multiple: 128, most: 2 ** 29 };

export interface Value {
  readonly type: string;
  value: unknown;
  readonly builtins: ReadonlyMap<string, Value>;
}

export class OverLimit extends Error {
  constructor(limit: string) {
    super(`The chat template went over its limit of ${limit}.`);
  }
}

export class Budget {
  private readonly largest: number;
  private readonly total: number;
  private spent = 0;

  constructor(inputs: Iterable<Value>) {
    let given = 0;
    for (const input of inputs) given += sizeOf(input, Number.POSITIVE_INFINITY);
    [this.largest, this.total] = [ONE_VALUE, ALL_VALUES].map(({ base, multiple, most }) =>
      Math.min(base + multiple * given, most),
    );
  }

  /** Throws if no value of this size may be made. */
  allow(size: number): void {
    if (size > this.largest) throw new OverLimit(`${this.largest} characters in one value`);
  }

  /** Counts one step, and the value that it gave. */
  spend(value?: Value): void {
    const size = value ? sizeOf(value, this.largest) : 0;
    this.allow(size);
    this.spent += ITEM_SIZE + size;
    if (this.spent > this.total) throw new OverLimit(`${this.total} characters in all its values`);
  }
}

/** About its length when written out, where a shared part counts each time. Counting stops past `most`. */
function sizeOf({ type, value }: Value, most: number, depth = 0): number {
  if (typeof value === "string") return value.length;
  if (!Array.isArray(value) && !(value instanceof Map)) return 0;
  // Only a namespace can grow after it was counted.
  if (type === "NamespaceValue" && depth > 0) throw new OverLimit("no namespace inside another value");
  let size = 0;
  for (const [key, item] of value.entries()) {
    size += ITEM_SIZE + depth + (key.length ?? 0) + sizeOf(item, most - size, depth + 1);
    if (size > most) break;
  }
  return size;
}

/** A number is a width. Lists and dictionaries hold separators or further arguments. */
function widest(args: Iterable<Value>): number {
  let most = 0;
  for (const { value } of args) {
    if (Array.isArray(value) || value instanceof Map) most = Math.max(most, widest(value.values()));
    else most = Math.max(most, typeof value === "string" ? value.length : Number(value) || 0);
  }
  return most;
}

/** At most how many pieces `part` cuts a text into. With no part, it is cut at white space. */
function pieces({ value: text }: Value, part: unknown): number {
  if (typeof text !== "string") return 0;
  if (typeof part !== "string" || part === "") return text.length + 1;
  let count = 1;
  for (let at = text.indexOf(part); at >= 0; at = text.indexOf(part, at + part.length)) count++;
  return count;
}

type Growth = (operand: Value, args: readonly Value[]) => number;

/** The filters and methods whose result can be many times what they are given, and the most that each adds. */
export const GROWTHS: ReadonlyMap<unknown, Growth> = new Map<unknown, Growth>([
  ["indent", (text, args) => pieces(text, "\n") * widest(args)],
  ["join", ({ value }, args) => (Object(value).length ?? 0) * widest(args)],
  ["replace", (text, args) => pieces(text, args[0]?.value) * widest(args)],
  ["split", (text, [separator]) => (pieces(text, separator?.value) * ITEM_SIZE) / 8],
  ["tojson", (operand, args) => sizeOf(operand, ONE_VALUE.most) * widest(args)],
]);
