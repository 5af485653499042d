// The order and number of an object's members, or of a set's items, as parametric rules. The parameter's 64 bits
// count the members so far and the required ones among them, and note which of the others have been written.

import { either, type Lark } from "./lark.ts";

export interface Members {
  /**
   * The terminals around and between members. `lead` comes before the first, in place of a comma.
   * llguidance crashes on an empty `comma`.
   */
  readonly marks: {
    readonly open: string;
    readonly comma: string;
    readonly close: string;
    readonly lead?: string;
  };
  /** Each once, in this order. */
  readonly inOrder: readonly string[];
  /** Each once, anywhere. */
  readonly required: readonly string[];
  /** Each at most once, anywhere. */
  readonly optional: readonly string[];
  /** Any number, once all that is required has been written. */
  readonly other?: string;
  readonly least: number;
  readonly most: number;
}

const COUNT_BITS = 10;
const COUNT = `[0:${COUNT_BITS}]`;
/** Beyond this many, required members come in order too. */
const MOST_UNORDERED = 32;

export function membersRule(lark: Lark, members: Members): string | undefined {
  const { marks, optional, other } = members;
  const inOrder = [...members.inOrder, ...members.required.slice(MOST_UNORDERED)];
  const required = members.required.slice(0, MOST_UNORDERED);
  const needed = inOrder.length + required.length;
  if (
    Math.max(needed, members.least) > Math.min(members.most, other ? members.most : needed + optional.length)
  )
    return undefined;
  if (needed + optional.length === 0 && !other) return `${marks.open} ${marks.close}`;
  const least = Math.min(members.least, 2 ** COUNT_BITS - 1);
  const most = members.most < 2 ** COUNT_BITS ? members.most : undefined;

  const requiredAt = COUNT_BITS + 32 - Math.clz32(inOrder.length);
  const optionalAt = requiredAt + required.length;
  const progress = `[${COUNT_BITS}:${requiredAt}]`;
  // An optional member for which no bit is left may come twice.
  const noted = Math.min(optional.length, 64 - optionalAt);
  const ones = (from: number, count: number): string | false =>
    count > 0 && `is_ones([${from}:${from + count}])`;
  const done = all(
    inOrder.length > 0 && `eq(${progress}, ${inOrder.length})`,
    ones(requiredAt, required.length),
  );
  const room = most !== undefined && `lt(${COUNT}, ${most})`;
  const left = noted < optional.length ? "true" : `not(${all(done, ones(optionalAt, noted))})`;

  const [first, named, rest, afterOthers] = [0, 1, 2, 3].map(() => lark.reserve());
  const nameds = either([
    ...inOrder.map((member, i) => `${member} ${rest}::incr(${progress}) %if eq(${progress}, ${i})`),
    ...required.map(
      (member, i) => `${member} ${rest}::set_bit(${requiredAt + i}) %if bit_clear(${requiredAt + i})`,
    ),
    ...optional.map((member, i) => {
      // Under a bound on their number, optional members must not take the place of required ones.
      const condition = all(i < noted && `bit_clear(${optionalAt + i})`, most !== undefined && done);
      return `${member} ${rest}::${i < noted ? `set_bit(${optionalAt + i})` : "_"} %if ${condition}`;
    }),
  ]);
  // Right recursion is slow for a long run, so other members are counted one by one only while that matters.
  const next = (comma: string): (string | undefined | false)[] => [
    nameds && `${comma} ${named}::incr(${COUNT}) %if ${all(left, room)}`,
    other &&
      (most ?? least) > 0 &&
      `${comma} ${other} ${rest}::incr(${COUNT}) %if ${all(done, `lt(${COUNT}, ${most ?? least})`)}`,
    other &&
      most === undefined &&
      `${comma} ${other} (${marks.comma} ${other})* ${afterOthers}::_ %if ${all(done, `ge(${COUNT}, ${least})`)}`,
  ];
  const close = `${marks.close} %if ${all(done, `ge(${COUNT}, ${least})`)}`;
  if (nameds) lark.define(`${named}::_`, nameds);
  lark.define(`${first}::_`, either([close, ...next(marks.lead ?? "")]) as string);
  lark.define(`${rest}::_`, either([close, ...next(marks.comma)]) as string);
  lark.define(`${afterOthers}::_`, either([close, next(marks.comma)[0]]) as string);
  return `${marks.open} ${first}::0`;
}

function all(...conditions: (string | false)[]): string {
  const real = conditions.filter((condition) => condition && condition !== "true") as string[];
  return real.length === 0 ? "true" : real.reduce((a, b) => `and(${a}, ${b})`);
}
