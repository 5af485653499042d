// Five trits a byte and 8-bit KV. The kernels that an option changes are compiled a second time, with its
// constant set and its name after theirs, when a program first needs one. The default kernels pay nothing.

import type { Launch } from "../launch.ts";

/** No kernel is changed by both. */
export const OPTION_KERNELS = {
  trits:
    /^(repack|matmul_\w+|tensor_(verify|prefill)_\w+|rotate_(decode|norm_project\w*)|attention_merge_rotate)$/,
  kv8: /^attention_(prepare|prefill_\d+|split|alone)$/,
} as const;

export type KernelOption = keyof typeof OPTION_KERNELS;

export function withOption(option: KernelOption, launches: readonly Launch[]): Launch[] {
  return launches.map((entry) =>
    OPTION_KERNELS[option].test(entry.kernel) ? { ...entry, kernel: `${entry.kernel}_${option}` } : entry,
  );
}
