// Builds the portable Metal kernels for this machine's NVIDIA GPU, and prints the folder that holds the library.
// Without a GPU, nvcc builds for its oldest, which still shows that they compile.

import { realpathSync } from "node:fs";
import { dirname, join } from "node:path";
import { libraryFileName } from "../../src/backends/libraries.ts";
import { messageOf } from "../../src/util/errors.ts";
import { AS_METAL, CLANG, INCLUDE, whyNoEmulator } from "../metal-emulator/clang.ts";
import {
  preprocess,
  SHARED_ARRAY,
  signaturesOf,
  standIns,
  withoutAttributes,
} from "../metal-emulator/rewrite.ts";
import { toolArguments } from "../native/arguments.ts";
import { kernelSource, LIBRARIES, type LibraryName, sourceHash } from "../native/metal.ts";
import { ensureBuilt, OUTPUT, ROOT, type Target } from "../native/target.ts";

const DIRECTORY = join(ROOT, ".build/metal-on-cuda");
const PORTABLE = LIBRARIES.filter((name) => name.startsWith("simdgroup"));

/** A block has 65,536 registers, which go out eight at a time, and the widest threadgroup has 384 threads. */
const MAX_REGISTERS = 168;

/** Unlike the emulator, and as Metal's compiler may, this fuses `a * b + c`. */
const FOR_NVIDIA = [
  ...["--target=nvptx64-nvidia-cuda", "-march=sm_75", "-Xclang", "-target-feature", "-Xclang", "+ptx78"],
  ...["-O2", "-fconvergent-functions", "-fno-strict-aliasing", "-ffp-contract=on", "-fno-exceptions"],
];

interface Translated {
  readonly library: LibraryName;
  readonly kernels: readonly string[];
  readonly text: string;
}

/** C++ with a CUDA kernel `run_NAME` for each Metal kernel. */
function translate(library: LibraryName): Translated {
  const source = kernelSource(library);
  const expanded = preprocess(source);
  const signatures = signaturesOf(expanded);
  const bodies = withoutAttributes(expanded).replace(
    SHARED_ARRAY,
    "  static __attribute__((address_space(3), loader_uninitialized, aligned(16))) $1 $2_storage$3;" +
      " using $2_type = $1$3; auto& $2 = *($2_type*)$2_storage;",
  );
  const entries = [...signatures].map(([name, { values, slotCount, scalars }]) => {
    const buffers = Array.from({ length: slotCount - 1 }, (_, i) => `(void*)given.buffers[${i}]`);
    return `extern "C" __attribute__((nvptx_kernel)) void run_${name}(emulator::Arguments<${buffers.length}, ${scalars}> given) {
  void* slots[] = {${buffers.join(", ")}, &given.scalars};
  emulator::Position at = emulator::position();
  ${name}(${values.join(", ")});
}`;
  });
  const text = [standIns(source), bodies, '#line 1 "entry points"', ...entries, ""].join("\n");
  return { library, kernels: [...signatures.keys()], text };
}

function imagesHeader(libraries: readonly Translated[]): string {
  const embedded = libraries.map(
    ({
      library,
    }) => `asm(R"(.pushsection .rodata; .balign 64; ${library}: .incbin "${library}.cubin"; .popsection)");
extern "C" __attribute__((visibility("hidden"))) const char ${library}[];\n`,
  );
  const images = libraries.map(({ library, kernels }) => `{${library}, {"${kernels.join('", "')}"}},\n`);
  return `${embedded.join("")}const Image IMAGES[] = {\n${images.join("")}};
const char SOURCE_HASH[] = "${sourceHash()}";\n`;
}

function target(): Target {
  const found = Bun.which(process.env.NVCC ?? "nvcc");
  const reason = whyNoEmulator() ?? (found ? undefined : "Metal on CUDA needs nvcc 13 on PATH.");
  if (reason) throw new Error(reason);
  const nvcc = realpathSync(found as string);
  const toolkit = join(dirname(nvcc), "..");
  const libdevice = [
    "-Xclang",
    "-mlink-builtin-bitcode",
    "-Xclang",
    `${toolkit}/nvvm/libdevice/libdevice.10.bc`,
  ];
  const libraries = PORTABLE.map(translate);
  const compile = ({ library }: Translated): string[] => {
    const includes = [INCLUDE, `-I${import.meta.dir}`];
    const toPtx = [CLANG, ...AS_METAL, ...FOR_NVIDIA, ...libdevice, ...includes, "-S", `${library}.cpp`];
    const steps = [
      [...toPtx, "-o", `${library}.ptx`],
      [nvcc, "-arch=native", `-maxrregcount=${MAX_REGISTERS}`, "-cubin", `${library}.ptx`],
    ];
    return ["sh", "-c", steps.map((step) => step.map(Bun.$.escape).join(" ")).join(" && ")];
  };
  return {
    sources: ["dylib", "tools/metal-on-cuda", "tools/metal-emulator/include"],
    generated: {
      ...Object.fromEntries(libraries.map(({ library, text }) => [`${library}.cpp`, text])),
      "images.h": imagesHeader(libraries),
    },
    commands: [
      ...libraries.map(compile),
      [
        ...[nvcc, "-std=c++17", "--shared", "--cudart=static", "-Xcompiler=-fPIC,-fvisibility=hidden,-Wall"],
        ...["-Xlinker=--exclude-libs=ALL", "-I.", `-I${ROOT}/dylib`, `-L${toolkit}/lib`],
        ...[join(import.meta.dir, "host.cu"), "-o", OUTPUT],
      ],
    ],
    parallel: true,
  };
}

await toolArguments("Builds the Metal kernels for an NVIDIA GPU, and prints their folder.");
try {
  await ensureBuilt(target(), join(DIRECTORY, libraryFileName("metal")));
  console.log(DIRECTORY);
} catch (error) {
  console.error(messageOf(error));
  process.exitCode = 1;
}
