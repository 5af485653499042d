import { EngineError } from "../errors.ts";
import type { Precision } from "../graph/tensor.ts";
import { cpuLowering } from "./cpu/lowering.ts";
import { cudaLowering } from "./cuda/lowering.ts";
import { DEVICE_NAMES, type DeviceName, findLibrary } from "./libraries.ts";
import { type Facts, NativeDevice } from "./library.ts";
import type { Lowering } from "./lowering.ts";
import { NativeBackend } from "./native-backend.ts";

export const BACKEND_CHOICES = ["auto", ...DEVICE_NAMES] as const;
export type BackendChoice = (typeof BACKEND_CHOICES)[number];

export interface BackendOptions {
  readonly backend: BackendChoice;
  readonly precision: Precision;
  /** CPU threads. The default is the library's choice. */
  readonly threads?: number;
  /** Asks the library for a kernel variant by name, in place of the best that the hardware runs. */
  readonly kernels?: string;
  /** Hears why `auto` passed over a device. */
  readonly onPassedOver?: (device: DeviceName, reason: string) => void;
}

const LOWERINGS: Partial<Record<DeviceName, (facts: Facts, precision: Precision) => Lowering>> = {
  cuda: cudaLowering,
  cpu: cpuLowering,
};

function openDevice(
  device: DeviceName,
  { precision, threads = 0, kernels = "" }: BackendOptions,
): NativeBackend {
  const lowering = LOWERINGS[device];
  if (!lowering) {
    throw new EngineError("backend_unavailable", `There is no ${device} back end yet. Use --backend cpu.`);
  }
  const native = new NativeDevice(findLibrary(device), threads, kernels);
  return new NativeBackend(device, precision, native, lowering(native.facts(), precision));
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
