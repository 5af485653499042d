import { expect, spyOn, test } from "bun:test";
import { openBackend } from "../../src/backends/open.ts";
import { Engine } from "../../src/engine/engine.ts";
import { openCheckpoint } from "../../src/weights/checkpoint.ts";
import { buildLibraries } from "../../tools/native/build.ts";
import { tinyPackDirectory } from "../support/packs.ts";

test("a self-tested device refuses a model at whose head size its attention is wrong", async () => {
  await buildLibraries({ only: ["cpu"] });
  using backend = openBackend({ backend: "cpu", precision: "exact", selfTest: true });
  using pack = openCheckpoint(tinyPackDirectory("tiny-gen1"));
  expect(new Engine(backend, pack).geometry.attention.headDim).toBe(128);

  const compile = backend.compile.bind(backend);
  spyOn(backend, "compile").mockImplementation((graph) => ({ ...compile(graph), run() {} }));
  expect(() => new Engine(backend, pack)).toThrow(/failed the self-test "attention, .* head size 128"/);
});
