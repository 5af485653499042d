import type { KvBits } from "../graph/ops.ts";
import type { Precision, WeightLayout } from "../graph/tensor.ts";
import { EngineError } from "../util/errors.ts";
import { CpuBackend } from "./cpu/backend.ts";
import { cudaLowering } from "./cuda/lowering.ts";
import { DEVICE_NAMES, type DeviceName, findLibrary, isAppleSilicon } from "./libraries.ts";
import { NativeDevice } from "./library.ts";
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
  /** The KV cache that Metal's choice of attention kernels is checked with. The engine's own option chooses the cache. */
  readonly kvBits?: KvBits;
  /** CPU threads. The default is the library's choice. */
  readonly threads?: number;
  /** Whether the CPU runs its first pass over 16-bit weights from their files, which must then stay open. */
  readonly lazy?: boolean;
  /** Asks the library for a kernel variant by name, in place of the best that the hardware runs. */
  readonly kernels?: string;
  /** How many times as fast as multiplying the CPU's lookup tables are taken to be. The default is to time them. */
  readonly tableGain?: number;
  /** Whether Metal checks each family of kernels before it first uses one. The default is yes. */
  readonly selfTest?: boolean;
  /** Whether Metal reads what `mlxfast tune` stored, and remembers the checks that passed. The default is yes. */
  readonly tuned?: boolean;
  /** Hears why `auto` passed over a device, or Metal its tensor ops or its stored tuning. */
  readonly onPassedOver?: (what: string, reason: string) => void;
}

function openDevice(
  device: DeviceName,
  {
    precision,
    weights = "2bit",
    kvBits = 16,
    threads = 0,
    lazy = false,
    kernels = "",
    tableGain,
    selfTest = true,
    tuned = true,
    onPassedOver,
  }: BackendOptions,
): NativeBackend {
  const native = new NativeDevice(findLibrary(device), threads, kernels);
  const layout = { weights };
  if (device === "cpu") return new CpuBackend(precision, native, layout, lazy, tableGain);
  if (device === "cuda")
    return new NativeBackend(
      device,
      precision,
      native,
      cudaLowering(native.facts(), precision, layout),
      layout,
    );
  using onFailure = new DisposableStack();
  const backend = onFailure.use(new MetalBackend(precision, native, layout));
  backend.chooseKernels({ selfTest, kvBits, tuned, onPassedOver });
  onFailure.move();
  return backend;
}

/**
 * A named device that is unavailable is an error. `auto` is Metal on Apple silicon, which always has a GPU, so
 * a failure there is a fault to report. Elsewhere it is CUDA if that opens.
 */
export function openBackend(options: BackendOptions): NativeBackend {
  if (options.backend !== "auto") return openDevice(options.backend, options);
  if (isAppleSilicon()) return openDevice("metal", options);
  try {
    if (process.platform !== "darwin") return openDevice("cuda", options);
  } catch (error) {
    if (!(error instanceof EngineError && error.code === "backend_unavailable")) throw error;
    options.onPassedOver?.("cuda", error.message);
  }
  return openDevice("cpu", options);
}
