import { suffix } from "bun:ffi";
import { existsSync } from "node:fs";
import { cpus } from "node:os";
import { dirname, join, resolve } from "node:path";
import { EngineError } from "../util/errors.ts";

export const DEVICE_NAMES = ["metal", "cuda", "cpu"] as const;
export type DeviceName = (typeof DEVICE_NAMES)[number];

/** Where the build puts the libraries for a run from source. */
export const BUILD_DIRECTORY = resolve(import.meta.dir, "../../.build/native");

/** Libraries inside a compiled binary. Its entry point fills this in before anything else runs. */
export const embeddedLibraries = new Map<DeviceName, string>();

/** An installed package has no build script, and builds on its first run. */
export const REBUILD = BUILD_DIRECTORY.includes("/node_modules/")
  ? `delete ${BUILD_DIRECTORY}, which the next run builds again`
  : "run `bun run build`";

const HOW_TO_BUILD: Record<DeviceName, string> = {
  metal: `On a Mac with Apple silicon, run \`xcode-select --install\` and then ${REBUILD}, or use --backend cpu.`,
  cuda: `Put nvcc on PATH and ${REBUILD}.`,
  cpu: `To get one, ${REBUILD}.`,
};

/** Also true under Rosetta, where the architecture is x64. */
export function isAppleSilicon(): boolean {
  return process.platform === "darwin" && (process.arch === "arm64" || cpus()[0].model.includes("Apple"));
}

export function libraryFileName(device: DeviceName): string {
  return `libmlxfast-${device}.${suffix}`;
}

/**
 * BENCH_WORKER_LIBRARY_DIR comes first. A compiled binary then prefers the library beside it to the one
 * inside it, which Bun must unpack to disk: the ranked sandbox forbids that.
 */
export function findLibrary(device: DeviceName): string {
  const home = embeddedLibraries.size > 0 ? dirname(process.execPath) : BUILD_DIRECTORY;
  const staged = [process.env.BENCH_WORKER_LIBRARY_DIR, home]
    .flatMap((directory) => (directory ? [join(directory, libraryFileName(device))] : []))
    .find((path) => existsSync(path));
  const path = staged ?? embeddedLibraries.get(device);
  if (path) return path;
  throw new EngineError(
    "backend_unavailable",
    `This build has no ${device} library. ${HOW_TO_BUILD[device]}`,
  );
}
