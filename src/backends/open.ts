import { headChecks, quickChecks, requirePassed } from "../graph/conformance/self-test.ts";
import type { KvBits } from "../graph/ops.ts";
import type { Precision, WeightLayout } from "../graph/tensor.ts";
import { EngineError } from "../util/errors.ts";
import { cpuLowering } from "./cpu/lowering.ts";
import { cudaLowering } from "./cuda/lowering.ts";
import { DEVICE_NAMES, type DeviceName, findLibrary } from "./libraries.ts";
import { type Facts, NativeDevice } from "./library.ts";
import type { Lowering, LoweringOptions } from "./lowering.ts";
import { MetalBackend } from "./metal/backend.ts";
import { NativeBackend } from "./native-backend.ts";

export const BACKEND_CHOICES = ["auto", ...DEVICE_NAMES] as const;
export type BackendChoice = (typeof BACKEND_CHOICES)[number];

export const MAX_THREADS = 1024;

export interface BackendOptions {
  readonly backend: BackendChoice;
  readonly precision: Precision;
  /** The default is `2bit`. */
  readonly weights?: WeightLayout;
  /** The KV cache that the self-test must cover beside F16. The engine's own option chooses the cache. */
  readonly kvBits?: KvBits;
  /** CPU threads. The default is the library's choice. */
  readonly threads?: number;
  /** Asks the library for a kernel variant by name, in place of the best that the hardware runs. */
  readonly kernels?: string;
  /** Whether to check the kernels against the reference first. The default is on Metal only. */
  readonly selfTest?: boolean;
  /** Whether Metal reads what `mlxfast tune` stored. The default is yes. */
  readonly tuned?: boolean;
  /** Hears why `auto` passed over a device, or Metal its tensor ops or its stored tuning. */
  readonly onPassedOver?: (what: string, reason: string) => void;
}

type Factory = (facts: Facts, precision: Precision, options: LoweringOptions) => Lowering;

const LOWERINGS: Record<Exclude<DeviceName, "metal">, Factory> = {
  cuda: cudaLowering,
  cpu: cpuLowering,
};

function openDevice(
  device: DeviceName,
  {
    precision,
    weights = "2bit",
    kvBits = 16,
    threads = 0,
    kernels = "",
    selfTest = device === "metal",
    tuned = true,
    onPassedOver,
  }: BackendOptions,
): NativeBackend {
  const native = new NativeDevice(findLibrary(device), threads, kernels);
  const layout = { weights };
  const backend =
    device === "metal"
      ? new MetalBackend(precision, native, layout)
      : new NativeBackend(
          device,
          precision,
          native,
          LOWERINGS[device](native.facts(), precision, layout),
          layout,
        );
  using onFailure = new DisposableStack();
  onFailure.use(backend);
  if (backend instanceof MetalBackend) backend.chooseKernels({ selfTest, kvBits, tuned, onPassedOver });
  else if (selfTest) requirePassed(backend, quickChecks(kvBits));
  if (selfTest) backend.checkAttention = (headDim) => requirePassed(backend, headChecks(kvBits, headDim));
  onFailure.move();
  return backend;
}

/** A named device that is unavailable is an error. `auto` takes the first that opens. */
export function openBackend(options: BackendOptions): NativeBackend {
  if (options.backend !== "auto") return openDevice(options.backend, options);
  for (const device of DEVICE_NAMES.filter((name) => name !== "cpu")) {
    if ((device === "metal") !== (process.platform === "darwin")) continue;
    try {
      return openDevice(device, options);
    } catch (error) {
      if (!(error instanceof EngineError && error.code === "backend_unavailable")) throw error;
      options.onPassedOver?.(device, error.message);
    }
  }
  return openDevice("cpu", options);
}
