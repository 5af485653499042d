// The package's entry: src/index.ts, with the kernels built on first use as they are for the executables beside this.

import { loadModel as load, type Model, type ModelOptions } from "../../src/index.ts";
import { ensureKernels } from "./first-run.ts";

export * from "../../src/index.ts";

export async function loadModel(options: ModelOptions = {}): Promise<Model> {
  await ensureKernels(options.log);
  return load(options);
}
