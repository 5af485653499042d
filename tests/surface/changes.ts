// Tells a broken promise from an addition. What the product takes may widen. What it gives may gain fields, kinds
// of object and values of a field, but a field that is there may not take another type or go missing.

import { ABSENT, isLiteral } from "./shape.ts";

export function formatShape(shape) {
  return [...shape]
    .map(([path, words]) => `${path}: ${words.join(" | ")}\n`)
    .sort()
    .join("");
}

export function parseShape(text) {
  return new Map([...text.matchAll(/^(.*?): (.*)$/gm)].map(([, path, words]) => [path, words.split(" | ")]));
}

function numbersOf(word) {
  const [, kind, low, high] = /^(integer|number)(?: (.*)\.\.(.*))?$/.exec(word) ?? [];
  if (kind) return { kind, low: Number(low || -Infinity), high: Number(high || Infinity) };
  if (/^-?\d+$/.test(word)) return { kind: "integer", low: Number(word), high: Number(word) };
}

function covers(wide, narrow) {
  if (wide === narrow || (wide === "string" && narrow.startsWith('"'))) return true;
  const [a, b] = [wide, narrow].map(numbersOf);
  return a && b && (a.kind === "number" || b.kind === "integer") && a.low <= b.low && a.high >= b.high;
}

const STILL_HOLDS = {
  takes: (before, now) => before.every((old) => now.some((word) => covers(word, old))),
  gives(before, now) {
    const empty = (word) => word === ABSENT || word === "null";
    const kept = before.every((old) => empty(old) || now.includes(old));
    const expected = (word) => before.includes(word) || (isLiteral(word) && before.some(isLiteral));
    return before.every(empty)
      ? !now.includes(ABSENT) || before.includes(ABSENT)
      : kept && now.every(expected);
  },
};

/** `side` is "takes" or "gives". */
export function changesOf(pinned, offered, side) {
  const [broken, added] = [[], []];
  for (const path of pinned.keys()) if (!offered.has(path)) broken.push(`${path} is gone`);
  for (const [path, now] of offered) {
    const before = pinned.get(path);
    const text = now.join(" | ");
    if (before) {
      if (before.join(" | ") === text) continue;
      (STILL_HOLDS[side](before, now) ? added : broken).push(
        `${path} was ${before.join(" | ")}, and is ${text}`,
      );
      continue;
    }
    const owner = /^(.*)(?:\.[^. ()[\]]+| [-#]\S+)$/.exec(path)?.[1];
    if (side === "takes" && pinned.has(owner) && !now.includes(ABSENT))
      broken.push(`${path} is new and required`);
    else added.push(`${path}: ${text}`);
  }
  return { broken, added };
}
