import { expect, test } from "bun:test";
import { GEOMETRIES } from "../../src/synthetic/sizes.ts";
import { dryRun } from "../../tools/metal-emulator/dry-run.ts";

/** macOS lends the GPU two thirds of a 16 GB Mac's memory, and allows a buffer half of it. */
const MEMORY = 16 * 2 ** 30;
const WEIGHT_BYTES_A_TOKEN = 6.8e9;

test("one token of the 27B model takes at most 700 dispatches and moves at most 8 GB", () => {
  const { dispatchesPerToken, bytesPerToken } = dryRun(GEOMETRIES["27b"], 4096);
  expect(dispatchesPerToken).toBeWithin(257, 701);
  expect(bytesPerToken).toBeWithin(WEIGHT_BYTES_A_TOKEN, 8e9);
});

test("the 27B model, its widest programs and 16,384 tokens of cache fit a 16 GB Mac", () => {
  const { largestBufferBytes, peakBytes } = dryRun(GEOMETRIES["27b"], 16384);
  expect(largestBufferBytes).toBeWithin(2 ** 28, MEMORY / 2);
  expect(peakBytes).toBeWithin(WEIGHT_BYTES_A_TOKEN, (2 * MEMORY) / 3);
});
