import { expect, test } from "bun:test";
import { BoundedCache } from "../src/util/bounded-cache.ts";

test("the values that were used least recently go first, until the rest fit", () => {
  const dropped = [];
  const cache = new BoundedCache(10, (value) => dropped.push(value));
  for (const key of "abc") cache.set(key, key, 3);
  cache.get("a");
  cache.set("d", "d", 7);
  expect(dropped).toEqual(["b", "c"]);
  cache.set("d", "D", 7);
  expect([..."abcd"].map((key) => cache.get(key))).toEqual(["a", undefined, undefined, "D"]);
});
