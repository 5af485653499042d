import { expect, test } from "bun:test";
import { openBackend } from "../../src/backends/open.ts";
import "../support/backends.ts";
import { begin, loadTiny, nextLogits, text } from "../support/engine.ts";
import { coreOn, drain, run, submit } from "../support/requests.ts";

test("a sequence whose logits are not finite fails alone", () => {
  using backend = openBackend({ backend: "cpu", precision: "fast" });
  const engine = loadTiny(backend, { slots: 2 });
  const spoil = (slot) =>
    backend.write(engine.model.stateOf(slot, 0, false)[0], new Float32Array(128).fill(Number.NaN));
  const core = coreOn(engine);
  const requests = [1, 2].map((seed) => ({ prompt: text(seed, 2), maxTokens: 8 }));
  const alone = run(core, requests[1]);
  const [spoilt, sound] = requests.map((request) => submit(core, request));
  while (sound.tokens.length < 2) core.step();
  spoil(0);
  drain(core);
  expect(spoilt.outcome.message).toContain("not finite");
  expect([sound.outcome, sound.tokens]).toEqual(["length", alone.tokens]);

  const stream = begin(engine, text(1, 2));
  spoil(stream.sequence.slot);
  expect(() => nextLogits(engine, stream)).toThrow("not finite");
});

test("native code never sees a size that is no integer, or a closed device", () => {
  const backend = openBackend({ backend: "cpu", precision: "fast" });
  for (const bytes of [Number.NaN, 2 ** 64, -1]) expect(() => backend.allocate(bytes)).toThrow(RangeError);
  const place = { buffer: backend.allocate(8), offset: Number.NaN };
  expect(() => backend.write(place, new Uint8Array(1))).toThrow(RangeError);
  backend[Symbol.dispose]();
  expect(() => backend.memory().device).toThrow("closed");
});
