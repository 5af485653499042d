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
];
const HEAP_PAGES = [join(import.meta.dir, "pages.c"), "-Wl,--wrap=map_pages,--wrap=unmap_pages"];

const [normal] = (await buildLibraries({ only: ["cpu"] })).values();
using device = new NativeDevice(normal, 1, "");

/** The variants that this processor passes over only have to link. */
function flagsFor(command: readonly string[]): string[] {
  if (command.includes("-shared")) return [...SANITIZERS, ...HEAP_PAGES];
  return command.includes(`-DVARIANT_${device.facts().kernels}`) ? SANITIZERS : ["-O0"];
}

const { sources, generated, commands } = cpuTarget({ compiler: ["gcc"] });
await ensureBuilt(
  {
    sources: [...sources, "tools/sanitize"],
    generated,
    commands: commands.map((command) => [...command, ...flagsFor(command)]),
  },
  join(DIRECTORY, libraryFileName("cpu")),
);
process.stdout.write(`${DIRECTORY}\n`);
