// Batches of more rows than any verify batch has.

import { expect, test } from "bun:test";
import { openBackend } from "../../../src/backends/open.ts";
import { footprintOf, totalBytes } from "../../../src/engine/memory/footprint.ts";
import { KV_BLOCK } from "../../../src/graph/ops.ts";
import { MAX_DECODE_ROWS, MAX_VERIFY_ROWS, PRECISIONS } from "../../../src/graph/tensor.ts";
import { availableBackends, isEmulated } from "../../support/backends.ts";
import { loadTiny, text } from "../../support/engine.ts";
import { HOT } from "../../support/requests.ts";
import { systemSuite } from "../../support/system.ts";

const LOGITS = { logits: true, topK: 1 };
const ROOM = { slots: MAX_DECODE_ROWS, context: MAX_DECODE_ROWS * KV_BLOCK };

systemSuite("wide batches", () => {
  const devices = availableBackends
    .filter((backend) => !isEmulated({ backend }))
    .flatMap((name) => PRECISIONS.map((precision) => [name, precision]));
  test.each(devices)(
    "on %s at %s, each of 256 streams gets the bits and the samples that it gets alone",
    (name, precision) => {
      using backend = openBackend({ backend: name, precision });
      const engine = loadTiny(backend, ROOM);
      const open = (i) => engine.open({ sampling: i % 2 ? { ...HOT, seed: i } : undefined });
      const widths = [MAX_DECODE_ROWS, 130, MAX_VERIFY_ROWS + 1];
      const watched = [0, 63, 64, 129, 200, 255];
      const alone = watched.map((i) => {
        using sequence = open(i);
        const tokens = text(i, widths.filter((width) => i < width).length);
        return tokens.map((token) => engine.decode([{ sequence, tokens: [token] }], LOGITS)[0][0]);
      });

      const sequences = Array.from({ length: MAX_DECODE_ROWS }, (_, i) => open(i));
      const steps = widths.map((width, step) =>
        engine.decode(
          sequences
            .slice(0, width)
            .map((sequence, i) => ({ sequence, tokens: text(i, 3).slice(step, step + 1) })),
          LOGITS,
        ),
      );
      expect(watched.map((i) => steps.flatMap((step) => step[i] ?? []))).toEqual(alone);
    },
    600_000,
  );

  test("batches that widen little by little stay within the memory plan", () => {
    using backend = openBackend({ backend: "cpu", precision: "fast" });
    const engine = loadTiny(backend, ROOM);
    for (let streams = MAX_VERIFY_ROWS + 1; streams <= MAX_DECODE_ROWS; streams += 4)
      engine.prepare([{ phase: "decode", predicted: "all", streams, rows: 1, sampled: true }]);
    const sizes = footprintOf({ config: engine.config, prefillRows: 0 });
    expect(backend.memory().peak).toBeLessThan(totalBytes(sizes, ROOM.context, ROOM.slots));
  });
});
