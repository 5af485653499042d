// Numbers within bounds. llguidance's own ranges have no exponents, and bar 0.05 where the maximum is 0.051, so
// they serve only beside `multipleOf`.

import { either, type Lark } from "./lark.ts";
import type { Node } from "./schema.ts";

/** Numbers with no sign. `holds` tells whether the two ends are among them. */
interface Sizes {
  readonly from: number;
  readonly to: number;
  holds(size: number): boolean;
}

const INTEGER = "/-?(0|[1-9][0-9]*)/";
const NUMBER = String.raw`/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/`;
/** Bounds are cut to these many digits on either side of the point. Beyond them an exponent is needed. */
const MOST_DIGITS = 40;
/** llguidance counts in 64 bits. */
const LARGEST_MULTIPLE = 9e18;
const EXPONENTS = Array.from({ length: 308 + 324 }, (_, i) => i - 323);
/** For each leading digit and each exponent, the least and the greatest number that is written with them. */
const DECADES = [1, 2, 3, 4, 5, 6, 7, 8, 9].map((digit) => ({
  digit,
  least: EXPONENTS.map((exponent) => Number(`${digit}e${exponent}`)),
  greatest: EXPONENTS.map((exponent) => Number(`${digit}.9999999999999999e${exponent}`)),
}));

/** The numbers that all of `nodes` accept. */
export function numberRule(lark: Lark, nodes: readonly Node[], integer: boolean): string | undefined {
  const given = (key: string): number[] => nodes.flatMap((node) => node[key] ?? []);
  const [above, below] = [Math.max(...given("exclusiveMinimum")), Math.min(...given("exclusiveMaximum"))];
  const [low, high] = [Math.max(above, ...given("minimum")), Math.min(below, ...given("maximum"))];
  const holds = (value: number): boolean => value >= low && value <= high && value > above && value < below;
  const steps = given("multipleOf");
  if (steps.length === 0 && !Number.isFinite(low) && !Number.isFinite(high))
    return integer ? INTEGER : NUMBER;
  // A step of 0.01 only bounds the decimal places.
  const places = Math.min(
    integer ? 0 : Infinity,
    ...steps.filter(isPlace).map((step) => Math.round(-Math.log10(step))),
  );
  const others = steps.filter((step) => !isPlace(step));
  const grid = Math.max(10 ** -places, ...others);

  const signed = [1, -1].map((sign) => {
    const [from, to] = sign > 0 ? [Math.max(low, 0), high] : [Math.max(-high, 0), -low];
    const sizes = { from, to, holds: (size: number) => holds(sign * size) };
    if (!samplesOf(sizes, grid).some((size) => size >= 0 && (sign > 0 || size > 0) && sizes.holds(size)))
      return undefined;
    const digits = others.length > 0 ? multiples(lark, sizes, integer, steps) : decimals(lark, sizes, places);
    return sign > 0 ? digits : `"-" ${digits}`;
  });
  const body = either([...signed, grid === 0 && scientific(holds)]);
  return body && (others.length > 0 ? lark.rule(body) : lark.terminal(body));
}

/** If any size on the grid holds, one of these does. Rounding takes 3 * 0.1 back to 0.3. */
function samplesOf({ from, to }: Sizes, grid: number): number[] {
  if (grid === 0) return [from, to, (from + to) / 2, 2 * from + 1];
  const nearest = [-1, 0, 1].map((n) => (Math.ceil(from / grid) + n) * grid);
  return Number.isInteger(grid) ? nearest : nearest.map((size) => Number(size.toPrecision(15)));
}

function isPlace(step: number): boolean {
  return step <= 1 && step.toExponential().startsWith("1e");
}

/** llguidance's multiples have no sign. With no spaces to skip, their lexeme joins those of the grammar around it. */
function multiples(
  lark: Lark,
  { from, to, holds }: Sizes,
  integer: boolean,
  steps: readonly number[],
): string {
  const schema = {
    type: integer ? "integer" : "number",
    [holds(from) ? "minimum" : "exclusiveMinimum"]: from,
    ...(to < LARGEST_MULTIPLE && { [holds(to) ? "maximum" : "exclusiveMaximum"]: to }),
    allOf: steps.map((multipleOf) => ({ multipleOf })),
    "x-guidance": { whitespace_flexible: false },
  };
  return lark.rule(`%json ${JSON.stringify(schema)}`);
}

function decimals(lark: Lark, { from, to, holds }: Sizes, places: number): string {
  const [low, high] = [from, Math.min(to, 10 ** MOST_DIGITS)].map((bound) =>
    Math.abs(bound).toLocaleString("en", { useGrouping: false, maximumFractionDigits: MOST_DIGITS }),
  );
  const fraction = places === 0 ? "" : `([.][0-9]{1,${places < Infinity ? places : ""}})?`;
  const ceiling = to < Infinity ? ` & ~/${greaterThan(high, !holds(Number(high)))}/` : "";
  return lark.terminal(`/(0|[1-9][0-9]*)${fraction}/ & /${greaterThan(low, holds(Number(low)))}/${ceiling}`);
}

/** A decimal is greater than `bound` if its whole part is longer, or if it is greater at the first digit to differ. */
function greaterThan(bound: string, orEqual: boolean): string {
  const [whole, fraction = ""] = bound.split(".");
  const anyFraction = "([.][0-9]*)?";
  const differing = [...whole, ...fraction].flatMap((digit, i) => {
    const greater = `[${Number(digit) + 1}-9]`;
    if (digit === "9") return [];
    return i < whole.length
      ? `${whole.slice(0, i)}${greater}[0-9]{${whole.length - i - 1}}${anyFraction}`
      : `${whole}[.]${fraction.slice(0, i - whole.length)}${greater}[0-9]*`;
  });
  const longer = `[0-9]{${whole.length + 1},}${anyFraction}`;
  const beyond = `${whole}[.]${fraction}${orEqual ? "" : "0*[1-9]"}[0-9]*`;
  return [longer, ...differing, beyond, ...(orEqual && !fraction ? [whole] : [])].join("|");
}

/** `De±N` where that number holds, and `D.DDDe±N` where all from D to D + 1 do. */
function scientific(holds: (value: number) => boolean): string | undefined {
  const mantissas = new Map<string, string[]>();
  for (const sign of ["", "-"]) {
    for (const { digit, least, greatest } of DECADES) {
      const fits = (size: number): boolean => holds(sign ? -size : size);
      const exact = EXPONENTS.filter((_, i) => fits(least[i]));
      const throughout = EXPONENTS.filter((_, i) => fits(least[i]) && fits(greatest[i]));
      mantissas.getOrInsert(exponentsOf(exact), []).push(String.raw`${sign}${digit}(\.0{1,16})?`);
      mantissas.getOrInsert(exponentsOf(throughout), []).push(String.raw`${sign}${digit}\.[0-9]{1,16}`);
    }
  }
  return either(
    [...mantissas].map(([exponents, some]) => exponents && `/(${some.join("|")})[eE](${exponents})/`),
  );
}

function exponentsOf(exponents: readonly number[]): string {
  const byTens = Map.groupBy(
    exponents,
    (n) => `${n < 0 ? "-" : "[+]?"}${Math.trunc(Math.abs(n) / 10) || "0?"}`,
  );
  return [...byTens]
    .map(([tens, some]) => `${tens}[${some.map((n) => Math.abs(n) % 10).join("")}]`)
    .join("|");
}
