import { expect, test } from "bun:test";
import { floorFault, gainsOf, lowerMedian } from "../../src/track/judge/composite.ts";
import { TRACK } from "./support.ts";

const control = { prefill: 16, decode: 81, decodeWithSeed: 96 };
const candidate = { prefill: 1, decode: 1, decodeWithSeed: 6 };

test("the composite weighs decoding three times as much as prefill", () => {
  expect(gainsOf(TRACK, control, candidate)).toEqual({
    prefill: 16,
    decode: 81,
    decodeWithSeed: 16,
    composite: expect.closeTo(2 * 27),
  });
});

test("a fixture may count the seed as decoding", () => {
  const gains = gainsOf({ ...TRACK, decode_window_includes_seed: true }, control, candidate);
  expect(gains).toMatchObject({ decode: 16, composite: expect.closeTo(16) });
});

test.each([
  [[5], 5],
  [[10, 2], 2],
  [[10, 2, 9], 9],
  [[4, 1, 3, 2], 2],
])("the lower median of %j is %d", (composites, median) => {
  expect(lowerMedian(composites.map((composite) => ({ gains: { composite } }))).gains.composite).toBe(median);
});

test("each gain has its own floor", () => {
  expect(floorFault(TRACK, { prefill: 0.95, decode: 0.95 })).toBeUndefined();
  expect(floorFault(TRACK, { prefill: 0.949, decode: 9 })).toContain("prefill gain is 0.949");
  expect(floorFault(TRACK, { prefill: 9, decode: 0.949 })).toContain("decode gain is 0.949");
});
