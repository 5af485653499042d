// Builds the CPU library with ASan and UBSan, apart from the normal one, and prints its folder. It needs gcc.

import { join } from "node:path";
import { libraryFileName } from "../../src/backends/libraries.ts";
import { NativeDevice } from "../../src/backends/library.ts";
import { buildLibraries } from "../native/build.ts";
import { cpuTarget } from "../native/cpu.ts";
import { ensureBuilt, ROOT } from "../native/target.ts";

const DIRECTORY = join(ROOT, ".build/sanitize");
const SANITIZERS = [
  ...["-O2", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"],
  // That check keeps every vector in memory, and makes the kernels four times as slow.
  "-fno-sanitize-address-use-after-scope",
  "-ftrivial-auto-var-init=pattern",
];
const WRAPPERS = [
  ...["pages.c", "scratch.c"].map((name) => join(import.meta.dir, name)),
  "-Wl,--wrap=map_pages,--wrap=unmap_pages,--wrap=pool_run",
];

const [normal] = (await buildLibraries({ only: ["cpu"] })).values();
using device = new NativeDevice(normal, 1, "");

/** The variants that this processor passes over only have to link. */
function flagsFor(command: readonly string[]): string[] {
  if (command.includes("-shared")) return [...SANITIZERS, ...WRAPPERS];
  return command.includes(`-DVARIANT_${device.facts().kernels}`) ? SANITIZERS : ["-O0"];
}

const target = cpuTarget({ compiler: ["gcc"] });
await ensureBuilt(
  {
    ...target,
    sources: [...target.sources, "tools/sanitize"],
    commands: target.commands.map((command) => [...command, ...flagsFor(command)]),
  },
  join(DIRECTORY, libraryFileName("cpu")),
);
process.stdout.write(`${DIRECTORY}\n`);
