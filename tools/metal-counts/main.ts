// Counts the hot Metal kernels' instructions, registers and spills, and fails if they break rules.ts.

import { messageOf } from "../../src/util/errors.ts";
import { toolArguments } from "../native/arguments.ts";
import { kernelSource, LIBRARIES } from "../native/metal.ts";
import { countKernels } from "./compile.ts";
import { estimates } from "./estimate.ts";
import { faultsOf, instructionsPerWeight, isHot } from "./rules.ts";

const args = await toolArguments(
  "Counts the hot Metal kernels with Mesa's Asahi compiler, and estimates the 27B model's speed from the counts. " +
    "It takes root, and tools/metal-counts/with-asahi.sh --install.",
  {
    pattern: {
      type: "positional",
      required: false,
      description: "Only count the kernels whose names match. If there is one, print its assembly too",
    },
  },
);

function main(pattern?: string): string[] {
  // The smaller attention heads run the same code in fewer registers.
  const wanted = (name: string): boolean =>
    pattern ? new RegExp(pattern).test(name) : isHot(name) && !/_head\d/.test(name);
  const kernels = new Map(LIBRARIES.flatMap((library) => [...countKernels(kernelSource(library), wanted)]));
  if (kernels.size === 0) throw new Error(`No kernel's name matches ${pattern}.`);
  if (kernels.size === 1) for (const { assembly } of kernels.values()) console.log(assembly);
  const rows = [...kernels].map(([kernel, counts]) => {
    const { instructions, registers, spills, loop } = counts;
    const each = instructionsPerWeight(kernel, counts)?.toFixed(2) ?? "";
    return [
      kernel,
      { instructions, registers, spills, "main loop": loop?.instructions ?? "", "a weight": each },
    ];
  });
  console.table(Object.fromEntries(rows));
  if (!pattern) console.log(estimates(kernels));
  return faultsOf(kernels);
}

try {
  const faults = main(args.pattern);
  if (faults.length > 0) throw new Error(faults.join("\n"));
} catch (error) {
  console.error(messageOf(error));
  process.exitCode = 1;
}
