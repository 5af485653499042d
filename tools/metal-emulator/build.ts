// Builds the emulator. Run as a program, it prints the folder that holds the library.

import { dirname, join } from "node:path";
import { libraryFileName } from "../../src/backends/libraries.ts";
import { messageOf } from "../../src/util/errors.ts";
import { toolArguments } from "../native/arguments.ts";
import { kernelFiles, kernelSource, LIBRARIES, type LibraryName, sourceHash } from "../native/metal.ts";
import { ensureBuilt, OUTPUT, ROOT, type Target } from "../native/target.ts";
import { AS_METAL, CLANG, INCLUDE, whyNoEmulator } from "./clang.ts";
import { emulatedSource } from "./rewrite.ts";

const EMULATOR_DIRECTORY = join(ROOT, ".build/metal-emulator");
const SOURCES = ["dylib", "tools/metal-emulator"];

const COMMON = ["-mavx2", "-mf16c", "-mfma", "-fno-strict-aliasing", "-ffp-contract=off", "-fPIC", INCLUDE];
const HOST = ["-std=c++17", "-O2", "-Wall", "-Wextra", "-Werror", "-fvisibility=hidden", `-I${ROOT}/dylib`];

interface Variant {
  readonly file: string;
  /** Beside the runtime. */
  readonly hostFiles: readonly string[];
  readonly kernelFlags: readonly string[];
  readonly hostFlags: readonly string[];
  readonly linkFlags: readonly string[];
}

function replayUnder(file: string, sanitizers: string, define: string, extra: string[] = []): Variant {
  const sanitize = `-fsanitize=${sanitizers}`;
  return {
    file,
    hostFiles: ["abi.cpp", "replay.cpp"],
    kernelFlags: ["-O1", "-gline-tables-only", "-fno-sanitize-recover=all", sanitize, ...extra],
    hostFlags: [`-D${define}`],
    linkFlags: [sanitize],
  };
}

const VARIANTS = {
  library: {
    file: libraryFileName("metal"),
    hostFiles: ["abi.cpp", "gpu.cpp"],
    kernelFlags: ["-O2"],
    hostFlags: [],
    linkFlags: ["-shared"],
  },
  /** Unoptimised, so that it counts the accesses that the source has. */
  traffic: {
    file: "libtraffic.so",
    hostFiles: ["abi.cpp", "traffic.cpp"],
    kernelFlags: ["-O0", "-fsanitize-coverage=func,trace-loads,trace-stores"],
    hostFlags: [],
    linkFlags: ["-shared"],
  },
  address: replayUnder("replay-asan", "address,undefined", "FOR_ASAN", [
    "-fsanitize-address-use-after-return=never",
  ]),
  thread: replayUnder("replay-tsan", "thread", "FOR_TSAN"),
} as const satisfies Record<string, Variant>;

/** Unrolling is for a GPU's registers. Here it takes several times as long to compile, and runs little faster. */
function rolled(source: string): string {
  return source.replaceAll("#pragma clang loop unroll(full)", "");
}

function libraryTable(libraries: readonly LibraryName[], hash: string): string {
  const names = libraries.map((name) => `${name.toUpperCase()}_LIBRARY`);
  return `#include "runtime.h"
namespace emulator {
extern const Library ${names.join(", ")};
const Library* const LIBRARIES[] = {&${names.join(", &")}, nullptr};
const char SOURCE_HASH[] = "${hash}";
}\n`;
}

/** The host does not depend on the kernels, so builds of other kernels share its objects. */
function buildHost(variant: keyof typeof VARIANTS): Promise<string[]> {
  const { hostFiles, hostFlags }: Variant = VARIANTS[variant];
  const objects = ["runtime.cpp", ...hostFiles].map(async (file) => {
    const path = join(EMULATOR_DIRECTORY, `${variant}-${file.replace(".cpp", ".o")}`);
    const command = [
      CLANG,
      ...COMMON,
      ...HOST,
      ...hostFlags,
      "-c",
      join(import.meta.dir, file),
      "-o",
      OUTPUT,
    ];
    await ensureBuilt({ sources: SOURCES, generated: {}, commands: [command] }, path);
    return path;
  });
  return Promise.all(objects);
}

function targetOf(
  { kernelFlags, linkFlags }: Variant,
  kernels: ReadonlyMap<string, string>,
  host: readonly string[],
): Target {
  const sources = new Map(
    LIBRARIES.map((name) => [name, kernelSource(name, kernels)] as const).filter(([, source]) =>
      /^kernel void/m.test(source),
    ),
  );
  const generated = Object.fromEntries([
    ...[...sources].map(([name, source]) => [`${name}.cpp`, rolled(emulatedSource(source, name))]),
    ["libraries.cpp", libraryTable([...sources.keys()], sourceHash(kernels))],
  ]);
  const files = Object.keys(generated);
  return {
    sources: SOURCES,
    generated,
    commands: [
      ...files.map((file) => [CLANG, ...COMMON, ...AS_METAL, ...kernelFlags, "-c", file]),
      [CLANG, ...linkFlags, ...files.map((file) => file.replace(".cpp", ".o")), ...host, "-o", OUTPUT],
    ],
    parallel: true,
  };
}

/** Brings a library, or a replay program under a sanitizer, up to date. Returns its path. */
export async function buildEmulator(
  variant: keyof typeof VARIANTS,
  { files = kernelFiles(), directory = EMULATOR_DIRECTORY } = {},
): Promise<string> {
  const reason = whyNoEmulator();
  if (reason) throw new Error(reason);
  const path = join(directory, VARIANTS[variant].file);
  await ensureBuilt(targetOf(VARIANTS[variant], files, await buildHost(variant)), path);
  return path;
}

if (import.meta.main) {
  await toolArguments("Builds the Metal emulator, and prints its folder.");
  try {
    console.log(dirname(await buildEmulator("library")));
  } catch (error) {
    console.error(messageOf(error));
    process.exitCode = 1;
  }
}
