import { expect, test } from "bun:test";
import { changesOf, parseShape } from "./changes.ts";

test.each([
  ["takes", "a.b: string", "", "broken"],
  ["takes", "a.b: string", "a.b: number", "broken"],
  ["takes", "a.b: absent | string", "a.b: string", "broken"],
  ["takes", 'a.b: "x" | "y"', 'a.b: "x"', "broken"],
  ["takes", "a.b: number 0..100", "a.b: number 0..2", "broken"],
  ["takes", "a.b: number", "a.b: integer", "broken"],
  ["takes", "", "a.b: string", "broken"],
  ["takes", "", "a --b: string", "broken"],
  ["takes", "", "a.b: absent | string", "added"],
  ["takes", "", "a(c.d): object\na(c.d).e: string", "added"],
  ["takes", 'a.b: "x"', "a.b: absent | string", "added"],
  ["takes", "a.b: -1 | integer 1..", "a.b: number -1..", "added"],
  ["gives", "a.b: string", "", "broken"],
  ["gives", "a.b: number", "a.b: string", "broken"],
  ["gives", "a.b: string", "a.b: absent | string", "broken"],
  ["gives", "a.b: string", "a.b: null | string", "broken"],
  ["gives", "a.b: null", "a.b: absent", "broken"],
  ["gives", 'a.b: "x"', 'a.b: "y"', "broken"],
  ["gives", "a.b: number", 'a.b: "x" | number', "broken"],
  ["gives", "", "a.b: string", "added"],
  ["gives", 'a.b: "x"', 'a.b: "x" | "y"', "added"],
  ["gives", "a.b: absent | string", "a.b: string", "added"],
  ["gives", "a.b: null", "a.b: object", "added"],
])("where the product %s, %j to %j counts as %s", (side, before, now, verdict) => {
  const changes = changesOf(...[before, now].map((lines) => parseShape(`a: object\n${lines}`)), side);
  expect(Object.keys(changes).filter((kind) => changes[kind].length > 0)).toEqual([verdict]);
});
