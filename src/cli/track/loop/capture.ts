// `mlxfast trace` when its output is a GPU capture for Xcode.

import { lstatSync } from "node:fs";
import { resolve } from "node:path";
import { MetalBackend } from "../../../backends/metal/backend.ts";
import type { Backend } from "../../../graph/backend.ts";
import { countOf, runWorkload, type Workload } from "../../../track/loop/workload.ts";
import { environment } from "../../../util/environment.ts";
import { refuseArgument } from "../../../util/errors.ts";
import { SELF } from "../../self.ts";

/** Xcode replays every dispatch, and a round of the 27B model has 600. */
const CAPTURED_ROUNDS = 4;

export function isCapture(path: string): boolean {
  return resolve(path).endsWith(".gputrace");
}

/** Metal allows a capture only if it was asked to as the process began, so this may start the program again. */
export function prepareCapture(path: string): void {
  if (lstatSync(path, { throwIfNoEntry: false }))
    refuseArgument(`${path} exists, and a capture replaces nothing. Remove it, or pass another --output.`);
  if (environment.MTL_CAPTURE_ENABLED !== "1")
    process.execve?.(SELF[0], [...SELF, ...process.argv.slice(2)], {
      ...environment,
      MTL_CAPTURE_ENABLED: "1",
    });
}

export function capturing(backend: Backend): MetalBackend {
  if (backend instanceof MetalBackend && backend.metal.captures) return backend;
  return refuseArgument(
    `A .gputrace needs Metal on a Mac, not ${backend.device}. For Perfetto, pass an --output that ends in .json.`,
  );
}

/** Captures the prefill and the first rounds. Returns what to print. */
export function writeCapture(path: string, workload: Workload, depth: number): string[] {
  // The first run records the programs and checks their kernels, which is not to be captured.
  const count = countOf(runWorkload(workload, depth), CAPTURED_ROUNDS);
  const { rounds } = capturing(workload.engine.backend).capture(resolve(path), () =>
    runWorkload({ ...workload, count }, depth),
  );
  return [`Captured the prefill and ${rounds.length} rounds. Open ${path} in Xcode.`];
}
