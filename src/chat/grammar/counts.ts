// xgrammar compiles and matches `x{m,n}` in time that grows as the square of n. These rules count in binary
// instead: `NAME_k` is 2^k of x, and `NAME_under_k` is fewer.

/** A string, a class, a name, a count, or any other one character. */
export const EBNF_PART = /"(?:\\.|[^"\\])*"|\[(?:\\.|[^\]\\])*\]|[\w-]+|\{[\d, -]+\}|./gs;
/** In a string of bounded length, xgrammar would allow raw tabs and no escapes. */
const ITS_CHARACTER = String.raw`[^"\\\r\n]`;
const JSON_CHARACTER = String.raw`[^\0-\x1f\"\\] | "\\" ["\\/bfnrt]`;

/** `grammar` is EBNF, as xgrammar makes it from a schema. */
export function withBinaryCounts(grammar: string): string {
  const names = new Map<string, string>();
  const rules = new Map<string, string>();

  function counted(item: string, count: string): string {
    const [least, most = least] = count
      .slice(1, -1)
      .split(",")
      .map((bound) => Number(bound.trim() || -1));
    const name = names.getOrInsert(item, `counted_${names.size}`);
    const define = (rule: string, body: () => string) => {
      if (!rules.has(rule)) rules.set(rule, body());
      return rule;
    };
    const power = (k: number): string =>
      define(`${name}_${k}`, () => (k === 0 ? item : `${power(k - 1)} ${power(k - 1)}`));
    const under = (k: number): string =>
      k === 0
        ? '""'
        : define(`${name}_under_${k}`, () => `${under(k - 1)} | ${power(k - 1)} ${under(k - 1)}`);
    const exactly = (n: number): string => (n <= 0 ? "" : `${power(log2(n))} ${exactly(n - 2 ** log2(n))}`);
    const fewerThan = (n: number): string => {
      const k = log2(n);
      return n === 2 ** k ? under(k) : `(${under(k)} | ${power(k)} ${fewerThan(n - 2 ** k)})`;
    };
    return `(${exactly(least)}${most < 0 ? `${power(0)}*` : fewerThan(Math.min(most - least + 1, 2 ** 30))})`;
  }

  const parts: string[] = [];
  for (const [part] of grammar.matchAll(EBNF_PART)) {
    if (part === ")") {
      parts.push(`${parts.splice(parts.lastIndexOf("(")).join("")})`);
    } else if (part.length > 1 && part[0] === "{") {
      while (parts.at(-1) === " ") parts.pop();
      const item = parts.pop() ?? "";
      parts.push(counted(item === ITS_CHARACTER ? JSON_CHARACTER : item, part));
    } else {
      parts.push(part);
    }
  }
  return parts.join("") + [...rules].map(([rule, body]) => `\n${rule} ::= ${body}`).join("");
}

function log2(n: number): number {
  return Math.floor(Math.log2(n));
}
