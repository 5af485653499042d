// An installed package runs from source. Install scripts are off by default, so the first run builds the kernels.

import { existsSync } from "node:fs";
import { join } from "node:path";
import { BUILD_DIRECTORY, libraryFileName } from "../../src/backends/libraries.ts";
import { messageOf } from "../../src/errors.ts";

/** Written last, so that a build that was cut short is taken up again. */
const BUILT = join(BUILD_DIRECTORY, ".first-run");

export async function buildOnFirstRun(): Promise<void> {
  const staged = process.env.BENCH_WORKER_LIBRARY_DIR;
  if (existsSync(BUILT) || (staged && existsSync(join(staged, libraryFileName("cpu"))))) return;
  process.stderr.write(`Building the kernels, once, in ${BUILD_DIRECTORY}\n`);
  try {
    const { buildLibraries } = await import("../native/build.ts");
    await buildLibraries();
    await Bun.write(BUILT, "");
  } catch (error) {
    process.stderr.write(
      `mlxfast: ${messageOf(error)}\nThe first run needs a C compiler and write access to the package's folder. ` +
        "The release executables need neither.\n",
    );
    process.exit(1);
  }
}
