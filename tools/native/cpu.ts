import { join } from "node:path";
import { CPU_CONSTANTS } from "../../src/backends/cpu/constants.ts";
import { CPU_PARAMS } from "../../src/backends/cpu/params.ts";
import { environment } from "../../src/util/environment.ts";
import { paramsHeader } from "./params-header.ts";
import { filesIn, OUTPUT, ROOT, type Target } from "./target.ts";

const AVX2 = ["-mavx2", "-mfma", "-mf16c"];

/** Each architecture's variants, best first, with the flags that allow their instructions. */
export const CPU_VARIANTS: Readonly<Record<string, Readonly<Record<string, readonly string[]>>>> = {
  x64: {
    avx512vnni: [...AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mavx512vnni"],
    avx2: AVX2,
    portable: [],
  },
  arm64: { neon: ["-march=armv8.2-a+dotprod"], portable: [] },
};

const FLAGS = [
  "-std=c11",
  "-D_GNU_SOURCE",
  "-O3",
  "-Wall",
  "-Wextra",
  "-fPIC",
  "-fvisibility=hidden",
  "-fno-strict-aliasing",
  "-fno-math-errno",
  // A compiler that fuses where it likes would round the same row differently in different kernels.
  "-ffp-contract=off",
  "-pthread",
];

export interface CpuToolchain {
  /** The compiler and any flags of its own. The default is $CC, or `cc`. */
  readonly compiler?: readonly string[];
  /** What the compiler builds for, as `process.arch` names it. */
  readonly architecture?: string;
}

export function cpuTarget({
  compiler = (environment.CC?.trim() || "cc").split(/\s+/),
  architecture = process.arch,
}: CpuToolchain = {}): Target {
  if (!Bun.which(compiler[0])) {
    const remedy = process.platform === "darwin" ? "Run `xcode-select --install`" : "Install gcc or clang";
    throw new Error(
      `The CPU library needs a C compiler, and ${compiler[0]} was not found. ${remedy}, or set CC to one.`,
    );
  }
  if (!Object.hasOwn(CPU_VARIANTS, architecture)) {
    throw new Error(`The CPU library has no kernels for ${architecture}. Use an x86-64 or arm64 machine.`);
  }
  const variants = Object.entries(CPU_VARIANTS[architecture]);
  const cc = [...compiler, ...FLAGS];
  const kernels = variants.map(([name, flags]) => [
    ...cc,
    ...flags,
    `-DVARIANT_${name}`,
    `-DKERNEL_TABLE=kernels_${name}`,
    ...["-I.", "-c", join(ROOT, "cpu/variant.c"), "-o", `${name}.o`],
  ]);
  const host = filesIn("dylib", ".c").filter((path) => path.startsWith(join(ROOT, "dylib/cpu_")));
  const objects = variants.map(([name]) => `${name}.o`);
  return {
    sources: ["cpu", "dylib"],
    generated: { "params.h": paramsHeader(CPU_PARAMS, CPU_CONSTANTS) },
    commands: [...kernels, [...cc, "-shared", ...host, ...objects, "-lm", "-o", OUTPUT]],
    parallel: true,
  };
}
