// .ci/metal runs the counts themselves. This shows that they can fail.

import { expect, test } from "bun:test";
import { countKernels } from "../../tools/metal-counts/compile.ts";
import { faultsOf } from "../../tools/metal-counts/rules.ts";
import { kernelSource } from "../../tools/native/metal.ts";
import { plantedFiles, slowSuite } from "./support.ts";

slowSuite("Asahi's counts", () => {
  test.each([
    [
      "a verify kernel with more sums than registers",
      "attention_packed_16",
      { file: "attention.metal", from: "attend_packed<2>", to: "attend_packed<6>" },
      /^attention_packed_16 spills/,
    ],
    [
      "an array that is indexed at run time",
      "delta_net",
      {
        file: "delta_net.metal",
        from: "float4 state[OWN_FOURS];",
        to: "float4 state[400];\n  state[steps] = stored[0];\n  stored[1] = state[head];",
      },
      /^delta_net spills/,
    ],
    [
      "one more operation for each weight",
      "matmul_rows_1",
      {
        file: "ternary.h",
        from: "& mask);",
        to: "& mask) * half2(half(3.0f));",
        kept: ["matmul_decode.metal"],
      },
      /^matmul_rows_1 takes 3\.\d+ instructions a weight/,
    ],
  ])("refuse %s", (_, kernel, fault, message) => {
    const source = kernelSource("simdgroup", plantedFiles(fault));
    expect(faultsOf(countKernels(source, (name) => name === kernel))).toEqual([
      expect.stringMatching(message),
    ]);
  });
});
