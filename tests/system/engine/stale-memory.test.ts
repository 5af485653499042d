// No logit on the CPU depends on memory that its pass did not write, or on how threads divide the work.
// Under .ci/sanitize, scratch and the kernels' local variables are poisoned too.

import { expect, test } from "bun:test";
import { openBackend } from "../../../src/backends/open.ts";
import { PRECISIONS, WEIGHT_LAYOUTS } from "../../../src/graph/tensor.ts";
import { availableBackends } from "../../support/backends.ts";
import { loadTiny, text } from "../../support/engine.ts";
import { systemSuite } from "../../support/system.ts";

/** Both sides of each change of matmul kernel, and counts that are padded. */
const ROWS = [1, 2, 7, 16, 17, 23, 33, 63];

/** Fills each new buffer with NaN, as F32 or F16, and the working memory again before each program. */
function poison(backend) {
  const [allocate, compile] = [backend.allocate.bind(backend), backend.compile.bind(backend)];
  const spoil = (buffer) => backend.write({ buffer, offset: 0 }, new Uint8Array(buffer.bytes).fill(0xff));
  // What a back end allocates while it compiles is working memory.
  const working = new Set();
  let compiling = false;
  backend.allocate = (bytes) => {
    const buffer = allocate(bytes);
    const dispose = buffer[Symbol.dispose];
    if (compiling) working.add(buffer);
    buffer[Symbol.dispose] = () => {
      working.delete(buffer);
      dispose();
    };
    spoil(buffer);
    return buffer;
  };
  backend.compile = (graph, apart) => {
    compiling = true;
    const program = compile(graph, apart);
    compiling = false;
    expect(working.size).toBeGreaterThan(0);
    const submit = () => {
      for (const buffer of working) spoil(buffer);
      program.submit();
    };
    return { ...program, submit };
  };
}

function logitsOn(backend, kvBits, mode) {
  const engine = loadTiny(backend, { slots: 3, context: 64, kvBits }, mode);
  const seen = [];
  const keep = (predictions) => {
    for (const { logits, input } of predictions.flat()) seen.push([Bun.hash(logits), input]);
  };
  const readout = { logits: true };
  {
    using sequence = engine.open();
    for (const rows of ROWS) keep(engine.decode([{ sequence, tokens: text(rows, rows) }], readout));
  }
  const sequences = [3, 37, 65].map((rows) => {
    const sequence = engine.open({ drafted: true });
    keep([engine.prefill(sequence, text(rows, rows), readout)]);
    return sequence;
  });
  for (const draft of [3, 0, 2]) {
    const batch = sequences.map((sequence) => ({ sequence, tokens: [sequence.length], draft }));
    keep(engine.decode(batch, readout));
    for (const [i, sequence] of sequences.entries()) sequence.truncate(sequence.length - Math.min(i, draft));
  }
  return seen;
}

const SETTINGS = PRECISIONS.flatMap((precision, i) =>
  WEIGHT_LAYOUTS.map((weights, j) => [
    precision,
    weights,
    i === j ? 16 : 8 >> i,
    i ? "mtp" : "dflash",
    2 + 3 * j + i,
  ]),
);

if (availableBackends.includes("cpu")) {
  systemSuite("poisoned memory", () => {
    test.each(SETTINGS)("changes no bit at %s, %s, %i-bit KV, with %s on %i threads", (...settings) => {
      const [precision, weights, kvBits, mode, threads] = settings;
      using clean = openBackend({ backend: "cpu", precision, weights, threads: 1 });
      using poisoned = openBackend({ backend: "cpu", precision, weights, threads });
      poison(poisoned);
      expect(logitsOn(poisoned, kvBits, mode)).toEqual(logitsOn(clean, kvBits, mode));
    });
  });
}
