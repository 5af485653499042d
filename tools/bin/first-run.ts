// An installed package runs from source. Install scripts are off by default, so the first run builds the kernels.

import { existsSync } from "node:fs";
import { join } from "node:path";
import { BUILD_DIRECTORY, libraryFileName } from "../../src/backends/libraries.ts";
import { environment } from "../../src/util/environment.ts";
import { EngineError, messageOf } from "../../src/util/errors.ts";

/** Written last, so that a build that was cut short is taken up again. */
const BUILT = join(BUILD_DIRECTORY, ".first-run");

export async function ensureKernels(
  say = (line: string): void => void process.stderr.write(`${line}\n`),
): Promise<void> {
  const staged = environment.BENCH_WORKER_LIBRARY_DIR;
  if (existsSync(BUILT) || (staged && existsSync(join(staged, libraryFileName("cpu"))))) return;
  say(`Building the kernels, once, in ${BUILD_DIRECTORY}`);
  try {
    const { buildLibraries } = await import("../native/build.ts");
    await buildLibraries();
    await Bun.write(BUILT, "");
  } catch (cause) {
    const message =
      `${messageOf(cause)}\nThe first run needs a C compiler and write access to the package's folder. ` +
      "The release executables need neither.";
    throw new EngineError("backend_unavailable", message, { cause });
  }
}

export async function buildOnFirstRun(): Promise<void> {
  await ensureKernels().catch((error) => {
    process.stderr.write(`mlxfast: ${messageOf(error)}\n`);
    process.exit(1);
  });
}
