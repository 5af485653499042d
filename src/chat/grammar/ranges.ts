// xgrammar's rules for a range of numbers are wrong: 0 to 1 admits 1.5, and "at least 0" refuses 0.5. So a range
// goes through it as a constant, and is then replaced by a rule that compares digit by digit.

import type { JsonObject } from "../types.ts";

interface Bound {
  readonly value: number;
  readonly inclusive: boolean;
}

const PLACEHOLDER = /"\\"mlxfast-range (\w+) ([[(])(\S+) (\S+)([\])])\\""/g;
const LARGEST = Number.MAX_SAFE_INTEGER;
/** Digits that may follow the last of a bound's while the number still equals that bound. */
const SPARE_DIGITS = 6;

/** Any decimals, and any n more digits of a whole part with what may follow them. */
const TAILS = [
  "decimals ::= [0-9]*",
  'integer_tail_0 ::= ""',
  'number_tail_0 ::= ("." [0-9]+)?',
  ...["integer", "number"].flatMap((type) =>
    Array.from(String(LARGEST), (_, n) => `${type}_tail_${n + 1} ::= [0-9] ${type}_tail_${n}`),
  ),
];

/** A schema that stands for the numbers within the bounds of `schema`. */
export function rangePlaceholder(schema: JsonObject, type: "integer" | "number"): JsonObject {
  const low = tighter(schema.minimum, schema.exclusiveMinimum, 1);
  const high = tighter(schema.maximum, schema.exclusiveMaximum, -1);
  const range = `${low.inclusive ? "[" : "("}${low.value} ${high.value}${high.inclusive ? "]" : ")"}`;
  return { const: `mlxfast-range ${type} ${range}` };
}

/** `grammar` is EBNF, as xgrammar makes it from a schema. Undefined if a range is empty. */
export function withRanges(grammar: string): string | undefined {
  const rules = new Map<string, { name: string; body: string }>();
  const named = grammar.replace(PLACEHOLDER, (found, type, open, low, high, close) => {
    const from = { value: Number(low), inclusive: open === "[" };
    const to = { value: Number(high), inclusive: close === "]" };
    const rule = () => ({ name: `range_${rules.size}`, body: signed(from, to, type === "number") });
    return rules.getOrInsertComputed(found, rule).name;
  });
  if ([...rules.values()].some(({ body }) => body === "")) return undefined;
  const added = [...rules.values()].map(({ name, body }) => `${name} ::= ${body}`);
  return added.length === 0 ? grammar : [named, ...added, ...TAILS].join("\n");
}

/** `sign` is 1 for a lower bound. In older schemas `exclusive` is a flag on `inclusive`. */
function tighter(inclusive: unknown, exclusive: unknown, sign: number): Bound {
  let bound = { value: -sign * LARGEST, inclusive: true };
  if (typeof inclusive === "number" && sign * inclusive > -LARGEST)
    bound = { value: inclusive, inclusive: exclusive !== true };
  if (typeof exclusive === "number" && sign * exclusive >= sign * bound.value)
    bound = { value: exclusive, inclusive: false };
  return bound;
}

function signed(low: Bound, high: Bound, fractions: boolean): string {
  const negated = ({ value, inclusive }: Bound) => ({ value: -value, inclusive });
  const positive = unsigned(low.value < 0 ? { value: 0, inclusive: true } : low, high, fractions);
  const negative = unsigned(
    high.value < 0 ? negated(high) : { value: 0, inclusive: false },
    negated(low),
    fractions,
  );
  return [...positive, ...negative.map((digits) => `"-" ${digits}`)].join(" | ");
}

/** One choice for each length of the whole part. */
function unsigned(low: Bound, high: Bound, fractions: boolean): string[] {
  if (low.value > high.value || high.value > LARGEST) return [];
  const [[lowWhole, lowFraction = ""], [highWhole, highFraction = ""]] = [low, high].map(({ value }) =>
    Math.abs(value).toLocaleString("en", { useGrouping: false, maximumFractionDigits: 100 }).split("."),
  );
  const [lows, highs] = [lowWhole + lowFraction, highWhole + highFraction];

  /** The digits from place `i` on. `atLow` and `atHigh` say whether those before it equal a bound's. */
  function rest(whole: number, i: number, atLow: boolean, atHigh: boolean): string | undefined {
    if (i > 0 && !atLow && !atHigh)
      return i > whole ? "decimals" : `${fractions ? "number" : "integer"}_tail_${whole - i}`;
    const highEnough = !atLow || (i >= lows.length && low.inclusive);
    const choices = i >= whole && highEnough && (!atHigh || i < highs.length || high.inclusive) ? ['""'] : [];
    if (i < whole || (fractions && i < Math.max(lows.length, highs.length) + SPARE_DIGITS)) {
      const first = atLow ? Number(lows[i] ?? 0) : Number(i === 0 && whole > 1);
      const last = atHigh ? Number(highs[i] ?? 0) : 9;
      for (let from = first; from <= last; ) {
        const [staysLow, staysHigh] = [atLow && from === first, atHigh && from === last];
        const to = staysLow || staysHigh ? from : last - Number(atHigh);
        const after = rest(whole, i + 1, staysLow, staysHigh);
        if (after) choices.push(`${i === whole ? '"." ' : ""}[${from}-${to}] ${after}`);
        from = to + 1;
      }
    }
    return choices.length === 0 ? undefined : `(${choices.join(" | ")})`;
  }

  const lengths = Array.from(
    { length: highWhole.length - lowWhole.length + 1 },
    (_, i) => lowWhole.length + i,
  );
  return lengths.flatMap(
    (whole) => rest(whole, 0, whole === lowWhole.length, whole === highWhole.length) ?? [],
  );
}
