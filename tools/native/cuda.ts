import { realpathSync } from "node:fs";
import { dirname, join } from "node:path";
import { CUDA_CONSTANTS, CUDA_PARAMS } from "../../src/backends/cuda/params.ts";
import { environment } from "../../src/util/environment.ts";
import { paramsHeader } from "./params-header.ts";
import { filesIn, OUTPUT, ROOT, type Target } from "./target.ts";

/** Machine code for Ampere, Ada and Hopper. Later GPUs compile the sm_80 PTX when they first load it. */
const ARCHITECTURES = [
  "-gencode=arch=compute_80,code=[sm_80,compute_80]",
  "-gencode=arch=compute_90a,code=sm_90a",
];

/** Undefined without nvcc. The CUDA runtime is linked in, so the library needs only the driver. */
export function cudaTarget(): Target | undefined {
  const found = Bun.which(environment.NVCC ?? "nvcc");
  if (!found) return undefined;
  const nvcc = realpathSync(found);
  const units = [join(ROOT, "dylib/cuda_host.cu"), ...filesIn("cuda", ".cu")];
  return {
    sources: ["cuda", "dylib"],
    generated: {
      "params.h": paramsHeader(CUDA_PARAMS, CUDA_CONSTANTS),
      "all.cu": units.map((unit) => `#include ${JSON.stringify(unit)}\n`).join(""),
    },
    commands: [
      [
        nvcc,
        ...[
          "-O3",
          "-std=c++17",
          // Inlining must not change a result, so kernels write fmaf where they mean one.
          "--fmad=false",
          "--ftz=true",
          "--threads=0",
          "--shared",
          "--cudart=static",
          ...ARCHITECTURES,
        ],
        ...["-Xcompiler=-fPIC,-fvisibility=hidden,-Wall", "-Xlinker=--exclude-libs=ALL,-s", "-I."],
        ...[`-L${join(dirname(nvcc), "../lib")}`, "all.cu", "-o", OUTPUT],
      ],
    ],
  };
}
