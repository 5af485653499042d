import { beforeAll, expect, test } from "bun:test";
import { fusionChecks } from "../../src/backends/metal/checks.ts";
import { ATTENTION_FAMILIES, defaultChoice, variantsOf } from "../../src/backends/metal/variants.ts";
import { Rig } from "../../src/graph/conformance/case.ts";
import { projectionCase } from "../../src/graph/conformance/linear.ts";
import { examine, quickChecks } from "../../src/graph/conformance/self-test.ts";
import { KV_BITS } from "../../src/graph/ops.ts";
import { buildEmulator } from "../../tools/metal-emulator/build.ts";
import { EVERY_VARIANT, failedGates, openEmulator, slowSuite, unusedKernels } from "./support.ts";

const WIDTHS = {
  "rows-1-2": [1, 2],
  "rows-3-4": [3, 4],
  "rows-5-8": [8],
  "rows-9-16": [16],
  "rows-17-64": [24, 32, 64],
  prefill: [131],
  int8: [35],
  "int8-decode": [2, 17],
};

slowSuite("trits, and 8- and 4-bit KV", () => {
  let library: string;
  beforeAll(async () => {
    library = await buildEmulator("library");
  });

  test("pass the checks of their gates and of every variant, which launch each of their kernels", () => {
    const unused = unusedKernels(library, "trits", (backend) => {
      const faults = EVERY_VARIANT.map(({ family, choice }) => backend.faultOf(choice, [family], 8));
      expect(faults.filter(Boolean)).toEqual([]);
      expect(failedGates(backend, 8, 256, ["matmul"])).toEqual([]);
    });
    expect(unused.filter((name) => /_(trits|kv8)\b/.test(name))).toEqual([]);
    expect(unused).toContain("matmul_rows_1");
  });

  test.each([
    [64, KV_BITS, "_head64"],
    [128, KV_BITS, "_head128"],
    [256, [4], "_kv4"],
  ])(
    "the checks at head size %d and %j bits pass, and launch each of their kernels",
    (headDim, caches, suffix) => {
      const unused = unusedKernels(library, "2bit", (backend) => {
        for (const bits of caches) {
          const variants = EVERY_VARIANT.filter(({ family }) => ATTENTION_FAMILIES.includes(family));
          const faults = variants.map(({ family, choice }) =>
            backend.faultOf(choice, [family], bits, headDim),
          );
          expect([...faults.filter(Boolean), ...failedGates(backend, bits, headDim, [])]).toEqual([]);
        }
      });
      expect(unused.filter((name) => name.includes(suffix))).toEqual([]);
    },
  );

  test.each(EVERY_VARIANT.filter(({ family }) => family in WIDTHS))(
    "$family $variant gives the same bits from trits as from 2-bit codes",
    ({ family, choice }) => {
      const [trits, codes] = ["trits", "2bit"].map((weights) => {
        using backend = openEmulator(library, "tensor-ops", weights);
        using rig = new Rig(backend, "layouts", false);
        const shape = {
          phase: /rows|decode/.test(family) ? "decode" : "prefill",
          inputs: 2048,
          outputs: [70],
        };
        const results = backend.under(choice, () =>
          WIDTHS[family].flatMap((rows) => projectionCase({ ...shape, rows }).run(rig)),
        );
        return results.map((result) => new Uint32Array(result.buffer));
      });
      expect(trits).toEqual(codes);
    },
  );

  test.each(variantsOf("attention", false))(
    "8-bit KV passes its checks with %s, in reverse sums",
    (attention) => {
      using backend = openEmulator(library, "reverse-sums");
      const checks = [...quickChecks(8), ...fusionChecks(8)].filter(({ kvBits }) => kvBits === 8);
      const findings = backend.under({ ...defaultChoice(false), attention }, () =>
        checks.map((entry) => examine(entry, backend)),
      );
      expect(findings.length).toBeGreaterThan(5);
      expect(findings.filter(({ passed }) => !passed)).toEqual([]);
    },
  );
});
