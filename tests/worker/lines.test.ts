import { expect, test } from "bun:test";
import * as fc from "fast-check";
import { readLines } from "../../src/track/worker/lines.ts";

/** Hands `text` over in pieces, all in one reused buffer. */
async function* pieces(text, size) {
  const bytes = Buffer.from(text);
  const buffer = Buffer.alloc(size);
  for (let at = 0; at < bytes.length; at += size)
    yield buffer.subarray(0, bytes.copy(buffer, 0, at, at + size));
}

test("lines are the same wherever the chunks are cut, and an overlong one gives only its size", async () => {
  const line = fc.string({
    unit: fc.constantFrom("a", "{", " ", "é", "語", "🌱"),
    minLength: 1,
    maxLength: 9,
  });
  const property = fc.asyncProperty(
    fc.array(line, { minLength: 1 }),
    fc.integer({ min: 1, max: 40 }),
    fc.constantFrom("", "\n"),
    async (lines, size, ending) => {
      const wanted = lines.map((text) =>
        Buffer.byteLength(text) > 12 ? { bytes: Buffer.byteLength(text) } : text,
      );
      expect(await Array.fromAsync(readLines(pieces(lines.join("\n") + ending, size), 12))).toEqual(wanted);
    },
  );
  await fc.assert(property, { seed: 1 });
});
