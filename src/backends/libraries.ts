import { suffix } from "bun:ffi";
import { existsSync } from "node:fs";
import { cpus } from "node:os";
import { dirname, join, resolve } from "node:path";
import { environment } from "../util/environment.ts";
import { EngineError } from "../util/errors.ts";

export const DEVICE_NAMES = ["metal", "cuda", "cpu"] as const;
export type DeviceName = (typeof DEVICE_NAMES)[number];

/** Where the build puts the libraries for a run from source. */
export const BUILD_DIRECTORY = resolve(import.meta.dir, "../../.build/native");

/** Libraries inside a compiled binary. Its entry point fills this in before anything else runs. */
export const embeddedLibraries = new Map<DeviceName, string>();

/** An executable away from the checkout that built it, as from an archive, Homebrew or a container image. */
const IS_RELEASE =
  import.meta.dir.startsWith("/$bunfs/") && !dirname(process.execPath).endsWith("/.build/release");

function rebuilding(): string {
  if (IS_RELEASE) return "install mlxfast again";
  // An installed package has no build script, and builds on its first run.
  if (BUILD_DIRECTORY.includes("/node_modules/"))
    return `delete ${BUILD_DIRECTORY}, which the next run builds again`;
  return "run `bun run build`";
}

export const REBUILD = rebuilding();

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
  const staged = [environment.BENCH_WORKER_LIBRARY_DIR, home]
    .flatMap((directory) => (directory ? [join(directory, libraryFileName(device))] : []))
    .find((path) => existsSync(path));
  const path = staged ?? embeddedLibraries.get(device);
  if (path) return path;
  throw new EngineError(
    "backend_unavailable",
    `This build has no ${device} library. ${IS_RELEASE ? "Install a build that has one, or use --backend cpu." : HOW_TO_BUILD[device]}`,
  );
}
