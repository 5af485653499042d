// The arm64 library under qemu-user. Bun stays native, and reaches it through neon-bridge/.

import { afterAll, beforeAll, describe, expect, test } from "bun:test";
import { dirname, join } from "node:path";
import { cpuLowering } from "../../src/backends/cpu/lowering.ts";
import { NativeDevice } from "../../src/backends/library.ts";
import { NativeBackend } from "../../src/backends/native-backend.ts";
import { layoutCases } from "../../src/graph/conformance/linear.ts";
import { CASES, checkCase } from "../../src/graph/conformance/suite.ts";
import { PRECISIONS } from "../../src/graph/tensor.ts";
import { cpuTarget } from "../../tools/native/cpu.ts";
import { ensureBuilt, OUTPUT, ROOT } from "../../tools/native/target.ts";
import { EVERY_TRIT_RUN, HALF_ROW_CASES, PANEL_CASES, TABLE_CASES } from "../support/kernels/cpu-cases.ts";
import { systemSuite } from "../support/system.ts";

const CROSS_COMPILER = "aarch64-linux-gnu-gcc";
const EMULATOR = "qemu-aarch64";
const BRIDGE = "tests/emulated/neon-bridge";
const BUILT = join(ROOT, ".build/emulated/neon");
const WITH_DOT_PRODUCTS = "neoverse-n1";
const WITHOUT_DOT_PRODUCTS = "cortex-a72";

const requireAll = process.env.MLXFAST_REQUIRE_ALL === "1";
const missing = [CROSS_COMPILER, EMULATOR].filter((tool) => !Bun.which(tool));

function bridgePart(compiler, file, flags) {
  const command = [compiler, "-O2", "-D_GNU_SOURCE", join(ROOT, BRIDGE, file), ...flags, "-o", OUTPUT];
  return { sources: [BRIDGE, "dylib"], generated: {}, commands: [command] };
}

async function build() {
  const [library, server] = [join(BUILT, "arm64.so"), join(BUILT, "server")];
  await ensureBuilt(cpuTarget({ compiler: [CROSS_COMPILER, "-Werror"], architecture: "arm64" }), library);
  await ensureBuilt(bridgePart(CROSS_COMPILER, "server.c", [library]), server);
  const loader = Bun.spawnSync([CROSS_COMPILER, "-print-file-name=ld-linux-aarch64.so.1"]).stdout;
  const systemRoot = dirname(dirname(loader.toString().trim()));
  for (const core of [WITH_DOT_PRODUCTS, WITHOUT_DOT_PRODUCTS]) {
    const words = [EMULATOR, "-cpu", core, "-L", systemRoot, server].map((word) => JSON.stringify(word));
    const flags = ["-shared", "-fPIC", `-DSERVER_COMMAND=${words.join(",")}`];
    await ensureBuilt(bridgePart("cc", "client.c", flags), join(BUILT, `${core}.so`));
  }
}

function openOn(core, kernels = "") {
  return new NativeDevice(join(BUILT, `${core}.so`), 2, kernels);
}

function backendOn(core, precision, weights) {
  const native = openOn(core);
  return new NativeBackend(
    "cpu",
    precision,
    native,
    cpuLowering(native.facts(), precision, () => 3),
    { weights },
  );
}

function conformance(core, precision, cases, weights = "2bit") {
  for (const entry of cases) {
    test(entry.name, () => {
      using backend = backendOn(core, precision, weights);
      const { error, limit } = checkCase(entry, backend);
      expect(error).toBeLessThanOrEqual(limit);
    });
  }
}

function trits(core, precision, keep = (_entry) => true) {
  let twoBit: NativeBackend | undefined;
  afterAll(() => twoBit?.[Symbol.dispose]());
  const cases = layoutCases(() => (twoBit ??= backendOn(core, precision, "2bit")));
  conformance(core, precision, [...cases, EVERY_TRIT_RUN].filter(keep), "trits");
}

if (missing.length > 0) {
  const remedy = "Install Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.";
  test.skipIf(!requireAll)(`arm64 under qemu needs ${missing.join(" and ")}`, () => {
    throw new Error(`${missing.join(" and ")} not found. ${remedy}`);
  });
} else {
  systemSuite("arm64 under qemu", () => {
    beforeAll(build);

    test("a core with dot products gets the neon kernels", () => {
      using device = openOn(WITH_DOT_PRODUCTS);
      expect(device.facts()).toMatchObject({ kernels: "neon", variants: ["neon", "portable"] });
    });

    test("a core without them gets the portable kernels, and refuses neon", () => {
      using device = openOn(WITHOUT_DOT_PRODUCTS);
      expect(device.facts().kernels).toBe("portable");
      expect(() => openOn(WITHOUT_DOT_PRODUCTS, "neon")).toThrow(/dot products.*Choose from: portable/);
    });

    const small = CASES.filter(({ large }) => !large);
    for (const precision of PRECISIONS) {
      describe(`neon ${precision}`, () =>
        conformance(WITH_DOT_PRODUCTS, precision, [...CASES, ...PANEL_CASES, ...HALF_ROW_CASES]));
      describe(`neon ${precision} trits`, () => trits(WITH_DOT_PRODUCTS, precision));
      describe(`portable ${precision}`, () =>
        conformance(WITHOUT_DOT_PRODUCTS, precision, [...small, TABLE_CASES[0]]));
      describe(`portable ${precision} trits`, () =>
        trits(WITHOUT_DOT_PRODUCTS, precision, ({ large }) => !large));
    }
  });
}
