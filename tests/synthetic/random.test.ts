import { expect, test } from "bun:test";
import { Random } from "../../src/util/random.ts";

const DRAWS = 40_000;

function mean(values: ArrayLike<number>): number {
  return Array.from(values).reduce((sum, value) => sum + value, 0) / values.length;
}

test("a sequence depends on its seed and stream, not on how it is drawn", () => {
  const words = (seed: number, stream?: string): number[] => [
    ...new Random(seed, stream).fillWords(new Uint32Array(4)),
  ];
  const random = new Random(1);
  expect([random.uint32(), ...random.fillWords(new Uint32Array(3))]).toEqual(words(1));
  expect(new Set([...words(1), ...words(2), ...words(2 ** 32 + 1), ...words(1, "other")]).size).toBe(16);
});

test("each of a word's sixteen codes is an even draw from 0, 1 and 2", () => {
  const words = new Random(1).fillTrits(new Uint32Array(DRAWS));
  for (let shift = 0; shift < 32; shift += 2) {
    const counts = [0, 0, 0, 0];
    for (const word of words) counts[(word >>> shift) & 3]++;
    expect(counts[3]).toBe(0);
    for (const count of counts.slice(0, 3)) expect(Math.abs(count / DRAWS - 1 / 3)).toBeLessThan(0.01);
  }
  expect(new Set(words).size).toBeGreaterThan(0.998 * DRAWS);
});

test("the distributions have their stated range and moments", () => {
  const random = new Random(2);
  const normals = random.normals(DRAWS, 3, 2);
  expect(mean(normals)).toBeCloseTo(3, 1);
  expect(Math.sqrt(mean(normals.map((value) => (value - 3) ** 2)))).toBeCloseTo(2, 1);
  expect(mean(Array.from({ length: DRAWS }, () => random.uniform(-1, 3)))).toBeCloseTo(1, 1);
  expect(new Set(Array.from({ length: 100 }, () => random.below(3)))).toEqual(new Set([0, 1, 2]));
  expect(new Set(random.signs(100))).toEqual(new Set([1, -1]));
  expect(mean(random.signs(DRAWS))).toBeCloseTo(0, 1);
});
