import type { ArgsDef } from "citty";
import { DEFAULT_DAILY_BYTES, DEFAULT_DISK_BYTES } from "../llm/disk-cache.ts";
import type { ModelOptions } from "../llm/options.ts";
import { environment } from "../util/environment.ts";
import { parseSize } from "./model-options.ts";
import { given } from "./options.ts";

export const diskCacheArgs = {
  "disk-cache": {
    type: "string",
    valueHint: "SIZE",
    description: `Disk for prompts that outlast a restart; 0 is off (default: $MLXFAST_DISK_CACHE_SIZE, or ${DEFAULT_DISK_BYTES / 1e9}GB)`,
  },
  "disk-cache-writes": {
    type: "string",
    valueHint: "SIZE",
    description: `The most to write to it in a day (default: ${DEFAULT_DAILY_BYTES / 1e9}GB)`,
  },
} as const satisfies ArgsDef;

type DiskCacheArgs = { readonly [Name in keyof typeof diskCacheArgs]?: string };

export function diskCacheOptions(
  args: DiskCacheArgs,
): Pick<ModelOptions, "diskCacheBytes" | "diskCacheDailyBytes"> {
  const usual = environment.MLXFAST_DISK_CACHE_SIZE;
  return {
    diskCacheBytes:
      given(args["disk-cache"], (text) => parseSize("--disk-cache", text)) ??
      (usual ? parseSize("MLXFAST_DISK_CACHE_SIZE", usual) : DEFAULT_DISK_BYTES),
    diskCacheDailyBytes: given(args["disk-cache-writes"], (text) => parseSize("--disk-cache-writes", text)),
  };
}
