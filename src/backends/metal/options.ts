// Five trits a byte, 8- and 4-bit KV, and the smaller attention heads. The kernels that an option changes are compiled
// a second time, with its constants set and its name after theirs, when a program first needs one. The default
// kernels pay nothing.

import type { KvBits } from "../../graph/ops.ts";
import type { Launch } from "../launch.ts";

export const DEFAULT_CONSTANTS = { TRITS: false, KV_BITS: 16, PAGED_HEAD: 256 };

const TERNARY_KERNELS =
  /^(repack|matmul_\w+|tensor_(verify|prefill)_\w+|rotate_(decode|norm_project\w*)|attention_merge_rotate)$/;
const PAGED_KERNELS = /^(tensor_)?attention_(prepare|prefill|packed|split|alone)(_\d+)?$/;

/** A kernel runs under one option at most. The host finds a library by what follows a name's last underscore. */
export const OPTIONS = {
  trits: { kernels: TERNARY_KERNELS, constants: { TRITS: true } },
  kv8: { kernels: PAGED_KERNELS, constants: { KV_BITS: 8 } },
  head64: { kernels: PAGED_KERNELS, constants: { PAGED_HEAD: 64 } },
  head128: { kernels: PAGED_KERNELS, constants: { PAGED_HEAD: 128 } },
  head64kv8: { kernels: PAGED_KERNELS, constants: { PAGED_HEAD: 64, KV_BITS: 8 } },
  head128kv8: { kernels: PAGED_KERNELS, constants: { PAGED_HEAD: 128, KV_BITS: 8 } },
  kv4: { kernels: PAGED_KERNELS, constants: { KV_BITS: 4 } },
  head64kv4: { kernels: PAGED_KERNELS, constants: { PAGED_HEAD: 64, KV_BITS: 4 } },
  head128kv4: { kernels: PAGED_KERNELS, constants: { PAGED_HEAD: 128, KV_BITS: 4 } },
} as const;

export type KernelOption = keyof typeof OPTIONS;

export function attentionOption(headDim: number, bits: KvBits): KernelOption | "" {
  const head = headDim === DEFAULT_CONSTANTS.PAGED_HEAD ? "" : `head${headDim}`;
  return `${head}${bits === 16 ? "" : `kv${bits}`}` as KernelOption | "";
}

export function withOption(option: KernelOption, launches: readonly Launch[]): Launch[] {
  return launches.map((entry) =>
    OPTIONS[option].kernels.test(entry.kernel) ? { ...entry, kernel: `${entry.kernel}_${option}` } : entry,
  );
}
