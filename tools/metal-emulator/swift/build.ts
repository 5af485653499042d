// Builds the real Swift host against the stand-in Metal module, and prints the folder that holds it.
// It needs swiftc, which with-swift.sh provides.

import { join } from "node:path";
import { libraryFileName } from "../../../src/backends/libraries.ts";
import { swiftHost } from "../../native/metal.ts";
import { ensureBuilt, filesIn, ROOT } from "../../native/target.ts";

const FOLDER = "tools/metal-emulator/swift";
const DIRECTORY = join(ROOT, ".build/metal-stand-in");

const module = ["-parse-as-library", "-module-name", "Metal", "-emit-module", "-emit-library", "-static"];
const standIn = ["swiftc", "-swift-version", "6", ...module, ...filesIn(FOLDER, ".swift")];
const host = swiftHost(["swiftc"], ["-warnings-as-errors", "-I.", "-L.", "-lMetal"]);
await ensureBuilt(
  { ...host, sources: [...host.sources, FOLDER], commands: [standIn, ...host.commands] },
  join(DIRECTORY, libraryFileName("metal")),
);
console.log(DIRECTORY);
