// Few processors have AMX, so its kernel also runs on a model of the instructions.

import { beforeAll, describe, expect, test } from "bun:test";
import { join } from "node:path";
import { cpuLowering } from "../../src/backends/cpu/lowering.ts";
import { NativeDevice } from "../../src/backends/library.ts";
import { NativeBackend } from "../../src/backends/native-backend.ts";
import { checkCase } from "../../src/graph/conformance/suite.ts";
import { cpuTarget } from "../../tools/native/cpu.ts";
import { ensureBuilt, ROOT } from "../../tools/native/target.ts";
import { PANEL_CASES } from "../support/kernels/cpu-cases.ts";
import { systemSuite } from "../support/system.ts";

const LIBRARY = join(ROOT, ".build/emulated/amx/library.so");

function build() {
  const target = cpuTarget();
  const link = target.commands.at(-1).filter((word) => !word.endsWith(".o"));
  const commands = [[...link, "-O1", "-I.", join(import.meta.dir, "amx.c"), "-lm"]];
  return ensureBuilt({ ...target, sources: [...target.sources, "tests/emulated"], commands }, LIBRARY);
}

systemSuite("emulated AMX", () => {
  beforeAll(build);

  describe.each([
    ["fast", "2bit"],
    ["exact", "2bit"],
    ["fast", "trits"],
  ])("%s %s", (precision, weights) => {
    for (const entry of PANEL_CASES) {
      test(entry.name, () => {
        const native = new NativeDevice(LIBRARY, 2, "portable");
        const lowering = cpuLowering(
          { ...native.facts(), kernels: "avx512vnni", amx: true },
          precision,
          () => 0,
        );
        using backend = new NativeBackend("cpu", precision, native, lowering, { weights });
        expect(checkCase(entry, backend).error).toBe(0);
      });
    }
  });
});
