import { expect, test } from "bun:test";
import * as fc from "fast-check";
import { planBuffers } from "../../src/graph/plan.ts";

test("values that are alive together never overlap", () => {
  const sizes = fc.array(fc.integer({ min: 1, max: 9000 }), { minLength: 12, maxLength: 12 });
  const steps = fc.array(fc.array(fc.nat(11), { maxLength: 4 }), { maxLength: 20 });
  const property = fc.property(sizes, steps, (size, uses) => {
    const { offsets, bytes } = planBuffers(uses, (value) => size[value]);
    for (const step of uses.keys()) {
      const alive = [...new Set(uses.slice(0, step + 1).flat())].filter((v) =>
        uses.slice(step).flat().includes(v),
      );
      let end = 0;
      for (const value of alive.sort((a, b) => offsets.get(a) - offsets.get(b))) {
        expect(offsets.get(value)).toBeGreaterThanOrEqual(end);
        end = offsets.get(value) + size[value];
      }
      expect(bytes).toBeGreaterThanOrEqual(end);
    }
  });
  fc.assert(property, { seed: 1 });
});

test("a long chain needs room for two values", () => {
  const uses = Array.from({ length: 100 }, (_, i) => [i, i + 1]);
  expect(planBuffers(uses, () => 4096).bytes).toBe(8192);
});
