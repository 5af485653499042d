// Numbers within bounds. llguidance's own ranges have no exponents, and bar 0.05 where the maximum is 0.051, so
// they serve only beside `multipleOf`.

import { either, type Lark } from "./lark.ts";
import type { Node } from "./schema.ts";

const INTEGER = "/-?(0|[1-9][0-9]*)/";
const NUMBER = String.raw`/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/`;
/** Bounds are cut to these many digits on either side of the point. Beyond them an exponent is needed. */
const MOST_DIGITS = 40;
/** llguidance counts in 64 bits. */
const LARGEST_MULTIPLE = 9e18;
const EXPONENTS = Array.from({ length: 308 + 324 }, (_, i) => i - 323);
const DIGITS = [1, 2, 3, 4, 5, 6, 7, 8, 9];

/** The numbers that all of `nodes` accept. */
export function numberRule(lark: Lark, nodes: readonly Node[], integer: boolean): string | undefined {
  const given = (key: string): number[] => nodes.flatMap((node) => node[key] ?? []);
  const [above, below] = [Math.max(...given("exclusiveMinimum")), Math.min(...given("exclusiveMaximum"))];
  const [low, high] = [Math.max(above, ...given("minimum")), Math.min(below, ...given("maximum"))];
  const holds = (value: number): boolean => value >= low && value <= high && value > above && value < below;
  const multiples = given("multipleOf").map((multipleOf) => ({ multipleOf }));
  if (multiples.length === 0 && !Number.isFinite(low) && !Number.isFinite(high))
    return integer ? INTEGER : NUMBER;
  const samples = integer
    ? [Math.ceil(low), Math.ceil(low) + 1, Math.floor(high), Math.floor(high) - 1]
    : [low, high, (low + high) / 2];
  if (Number.isFinite(low + high) && !samples.some(holds)) return undefined;

  if (multiples.length === 0) {
    const [positive, negative] = [1, -1].map((sign) =>
      magnitudes(lark, integer, sign > 0 ? [low, high] : [-high, -low], (size) => holds(sign * size)),
    );
    return lark.terminal(
      either([positive, low < 0 && negative && `"-" ${negative}`, !integer && scientific(holds)]) as string,
    );
  }
  const range = {
    type: integer ? "integer" : "number",
    ...(low > -Infinity && {
      [low === above ? "exclusiveMinimum" : "minimum"]: Math.max(low, -LARGEST_MULTIPLE),
    }),
    ...(high < Infinity && {
      [high === below ? "exclusiveMaximum" : "maximum"]: Math.min(high, LARGEST_MULTIPLE),
    }),
  };
  // With no spaces to skip, its lexeme joins those of the grammar around it.
  const options = { whitespace_flexible: false };
  return lark.rule(`%json ${JSON.stringify({ allOf: [range, ...multiples], "x-guidance": options })}`);
}

/** The decimals with no sign from `low` to `high`. `holds` says whether the ends are among them. */
function magnitudes(
  lark: Lark,
  integer: boolean,
  [low, high]: readonly number[],
  holds: (size: number) => boolean,
): string | undefined {
  if (high < 0) return undefined;
  const [from, to] = [Math.max(low, 0), Math.min(high, 10 ** MOST_DIGITS)].map((bound) =>
    Math.abs(bound).toLocaleString("en", { useGrouping: false, maximumFractionDigits: MOST_DIGITS }),
  );
  const form = `/(0|[1-9][0-9]*)${integer ? "" : "([.][0-9]+)?"}/`;
  const ceiling = high < Infinity ? ` & ~/${greaterThan(to, !holds(Number(to)))}/` : "";
  return lark.terminal(`${form} & /${greaterThan(from, holds(Number(from)))}/${ceiling}`);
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
    for (const digit of DIGITS) {
      const at = (mantissa: string) => (exponent: number) => holds(Number(`${sign}${mantissa}e${exponent}`));
      const exact = EXPONENTS.filter(at(`${digit}`));
      const throughout = exact.filter(at(`${digit}.9999999999999999`));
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
