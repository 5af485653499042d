import { join } from "node:path";
import { consola } from "consola";
import {
  BUILD_DIRECTORY,
  type DeviceName,
  isAppleSilicon,
  libraryFileName,
} from "../../src/backends/libraries.ts";
import { messageOf } from "../../src/util/errors.ts";
import { cpuTarget } from "./cpu.ts";
import { cudaTarget } from "./cuda.ts";
import { metalTarget } from "./metal.ts";
import { ensureBuilt, type Target } from "./target.ts";

/** A target is undefined when its compiler is not on this machine. The CPU's throws then. Metal is first, since it checks for a Mac's tools. */
const TARGETS: Record<DeviceName, () => Target | undefined> = {
  metal: metalTarget,
  cpu: cpuTarget,
  cuda: cudaTarget,
};

const COMPILERS: Record<DeviceName, string> = {
  cpu: "a C compiler",
  cuda: "nvcc 13",
  metal: "a Mac with Apple silicon, and swiftc",
};

/**
 * Brings the libraries in .build/native up to date, and returns the path of each. The CPU library must
 * build, and on Apple silicon so must Metal's. Another that fails is left out with a warning, unless it is `required`.
 */
export async function buildLibraries({
  only,
  required = [],
}: {
  only?: readonly DeviceName[];
  required?: readonly DeviceName[];
} = {}): Promise<Map<DeviceName, string>> {
  const built = new Map<DeviceName, string>();
  for (const device of only ?? (Object.keys(TARGETS) as DeviceName[])) {
    const mandatory =
      device === "cpu" || (device === "metal" && isAppleSilicon()) || required.includes(device);
    const path = join(BUILD_DIRECTORY, libraryFileName(device));
    try {
      const target = TARGETS[device]();
      if (!target && mandatory) throw new Error(`The ${device} library needs ${COMPILERS[device]} on PATH.`);
      if (!target) continue;
      await ensureBuilt(target, path);
      built.set(device, path);
    } catch (error) {
      if (mandatory) throw error;
      consola.warn(`Going on without the ${device} library. ${messageOf(error)}`);
    }
  }
  return built;
}
