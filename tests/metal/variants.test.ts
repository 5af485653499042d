// What the variants' own checks leave out, because those run on every user's GPU and must be quick.

import { beforeAll, expect, test } from "bun:test";
import { cachedAttention } from "../../src/backends/metal/checks.ts";
import { defaultChoice, variantsOf } from "../../src/backends/metal/variants.ts";
import { Rig, segmentOf, sliceRows } from "../../src/graph/conformance/case.ts";
import { DELTA_NET_CASES } from "../../src/graph/conformance/delta-net.ts";
import { examine } from "../../src/graph/conformance/self-test.ts";
import { rowsIn } from "../../src/graph/step.ts";
import { buildEmulator } from "../../tools/metal-emulator/build.ts";
import { EDGE_CASES } from "./cases.ts";
import { openEmulator, slowSuite } from "./support.ts";

slowSuite("the variants", () => {
  let library: string;
  beforeAll(async () => {
    library = await buildEmulator("library");
  });

  test.each([
    ["dense matmuls in registers", /^dense matmul/, defaultChoice(false)],
    ["attention on tensor ops", /^(prefill|decode) attention/, defaultChoice(true)],
  ])("%s pass the edge cases", (_, names, choice) => {
    using backend = openEmulator(library, "tensor-ops,reverse-sums");
    const cases = EDGE_CASES.filter(({ name }) => names.test(name));
    const findings = backend.under(choice, () => cases.map((entry) => examine(entry, backend)));
    expect(findings).not.toBeEmpty();
    expect(findings.filter(({ passed }) => !passed)).toEqual([]);
  });

  test("of decode attention on tensor ops give each row its own bits, in two sequences and past the last split", () => {
    using backend = openEmulator(library, "tensor-ops,reverse-sums");
    using rig = new Rig(backend, "packed");
    const { cache, weights, width } = cachedAttention(rig, { heads: 7, kvHeads: 1, headDim: 64 }, 2 * 2112);
    const qkv = rig.random.normals(16 * width);
    const attend = (verify, first, ...segments) => {
      const [step, rows] = [rig.step("decode", segments), rowsIn(segments)];
      return backend.under({ verify }, () =>
        rig.evaluate({ rows, rowCount: step.rowCount }, (g, input) =>
          g.attention(step, input(sliceRows(qkv, width, first, first + rows)), weights, {
            ...cache,
            blocksPerSlot: 33,
          }),
        ),
      );
    };
    const segments = [segmentOf(15, { start: 2040 }), segmentOf(1, { slot: 1 })];
    const [packed, plain] = ["tensor-96", "packed-96"].map((verify) => attend(verify, 0, ...segments));
    expect(Math.max(...packed.map((value, i) => Math.abs(value - plain[i])))).toBeLessThan(1e-4);
    for (const row of [0, 14, 15]) {
      const alone = attend("tensor-96", row, row < 15 ? segmentOf(1, { start: 2040 + row }) : segments[1]);
      expect(alone).toEqual(sliceRows(packed, 7 * 64, row, row + 1));
    }
  });

  test("of the delta net pass its checks, the one in chunks with sums in another order too", () => {
    using backend = openEmulator(library, "reverse-sums");
    const cases = DELTA_NET_CASES.filter(({ name }) => !name.includes("48 value heads"));
    for (const delta of variantsOf("delta", false)) {
      const findings = backend.under({ delta }, () => cases.map((entry) => examine(entry, backend)));
      expect(findings.filter(({ passed }) => !passed)).toEqual([]);
    }
  });

  test("of prefill attention on SIMD-group matrices give the same bits", () => {
    using backend = openEmulator(library);
    const [first, ...others] = variantsOf("attention", false).map((attention) => {
      using rig = new Rig(backend, "queries");
      const [start, rows] = [50, 29];
      const { cache, weights, width } = cachedAttention(rig, { heads: 2, kvHeads: 1, headDim: 256 }, 79);
      const step = rig.step("prefill", [segmentOf(rows, { start })]);
      return backend.under({ ...backend.choice, attention }, () =>
        rig.evaluate({ rows, rowCount: step.rowCount }, (g, input) =>
          g.attention(step, input(rig.random.normals(rows * width)), weights, cache),
        ),
      );
    });
    expect(others).toEqual([first, first]);
  });
});
