import { join, resolve } from "node:path";
import { EngineError } from "../util/errors.ts";
import { isDirectory, isPresent } from "../util/files.ts";
import { readModelJson } from "../util/json-file.ts";
import { openStoredCheckpoint, type StoredCheckpoint } from "./checkpoint.ts";
import { CONFIG_FILE, FORMAT_SETTINGS } from "./config.ts";
import { isDflashConfig, MTP_MODEL_TYPE } from "./drafters/config.ts";
import { findLoneHead, openDrafterStore } from "./drafters/files.ts";
import type { DrafterMode } from "./drafters/types.ts";
import { storageOf } from "./gguf/block-file.ts";
import { GgufCheckpoint } from "./gguf/checkpoint.ts";
import { findBlockFile, openBlockFile, roleOf } from "./gguf/open.ts";
import { visionOf } from "./gguf/vision.ts";
import { StoredHalves } from "./half-checkpoint.ts";
import { isRotated, packedModulesOf } from "./inventory.ts";
import { METADATA } from "./metadata.ts";
import { findChatTemplate } from "./text-files.ts";
import type { Checkpoint, ModelConfig, Storage } from "./types.ts";
import type { VisionConfig } from "./vision-types.ts";

/** A part that is there but cannot be used, and why. */
export interface Unusable {
  readonly problem: string;
}

export interface FilesDescription {
  readonly path: string;
  readonly format: string;
  readonly synthetic: boolean;
  /** By type, the largest first. */
  readonly tensors: readonly (Storage & { readonly count: number })[];
}

/** `inspect --json` prints this, where a config's key is `geometry`. */
export interface ModelDescription extends FilesDescription {
  /** What a GGUF calls itself. */
  readonly name: string | null;
  readonly geometry: ModelConfig;
  readonly stopTokens: readonly number[];
  readonly chatTemplate: boolean;
  readonly rotation: {
    readonly block: number;
    readonly widths: readonly number[];
    readonly matrices: number;
  } | null;
  readonly vision: ({ readonly path: string } & ({ readonly geometry: VisionConfig } | Unusable)) | null;
}

/** What to open `path` as. Whatever is not plainly something else is a model, so that it is refused as one. */
export function kindAt(path: string): "model" | "drafter" | "vision" {
  const single = findBlockFile(resolve(path)) ?? findBlockFile(resolve(path), ["dflash", "mtp"]);
  if (single !== undefined) {
    using file = openBlockFile(single);
    const role = roleOf(file);
    return role === "dflash" || role === "mtp" ? "drafter" : role;
  }
  if (!isDirectory(path)) return /mtp[^/]*\.safetensors$/.test(path) ? "drafter" : "model";
  const configPath = join(path, CONFIG_FILE);
  const json = isPresent(configPath) ? readModelJson(configPath) : {};
  if (json.model_type === FORMAT_SETTINGS.model_type) return "model";
  return isDflashConfig(json) || json.model_type === MTP_MODEL_TYPE || findLoneHead(path)
    ? "drafter"
    : "model";
}

export function describeModel(path: string): ModelDescription {
  using checkpoint = openStoredCheckpoint(path);
  const { directory, config, stopTokens, synthetic } = checkpoint;
  const { vision }: Checkpoint = checkpoint;
  const gguf = checkpoint instanceof GgufCheckpoint ? checkpoint : undefined;
  const name = gguf?.file.metadata["general.name"];
  return {
    path: directory,
    ...formatOf(checkpoint),
    synthetic,
    name: typeof name === "string" ? name : null,
    geometry: config,
    stopTokens,
    chatTemplate: findChatTemplate(directory) !== undefined,
    rotation:
      checkpoint instanceof StoredHalves || !isRotated(config)
        ? null
        : {
            block: config.hadamardBlock,
            widths: [...checkpoint.rotation.keys()],
            matrices: packedModulesOf(config).length,
          },
    vision: vision
      ? { path: gguf?.visionFile ?? directory, ...unlessRefused(() => ({ geometry: vision().config })) }
      : null,
  };
}

export function describeDrafter(path: string): FilesDescription & { readonly mode: DrafterMode } {
  using store = openDrafterStore(resolve(path));
  const { directory, format, synthetic, mode } = store;
  return { path: directory, format, synthetic, mode, tensors: totalsByType(store.storage) };
}

/** Of an mmproj file. */
export function describeVision(path: string): FilesDescription & { readonly geometry: VisionConfig } {
  using file = openBlockFile(resolve(path));
  const { format, synthetic } = file;
  return { path: file.path, format, synthetic, geometry: visionOf(file).config, tensors: totalsOfFile(file) };
}

export function unlessRefused<T>(describe: () => T): T | Unusable {
  try {
    return describe();
  } catch (error) {
    if (error instanceof EngineError) return { problem: error.message };
    throw error;
  }
}

function formatOf(
  checkpoint: StoredCheckpoint | GgufCheckpoint | StoredHalves,
): Pick<FilesDescription, "format" | "tensors"> {
  if (checkpoint instanceof GgufCheckpoint)
    return { format: checkpoint.file.format, tensors: totalsOfFile(checkpoint.file) };
  const transformed = checkpoint.shards.files.some(({ metadata }) => METADATA.weightsVersion in metadata);
  return {
    format: transformed
      ? "weights folder"
      : checkpoint instanceof StoredHalves
        ? "safetensors"
        : "MLX checkpoint",
    tensors: totalsByType(
      [...checkpoint.shards.tensors.values()].map(({ dtype, bytes }) => ({ type: dtype, bytes })),
    ),
  };
}

function totalsOfFile({ path, tensors }: GgufCheckpoint["file"]): FilesDescription["tensors"] {
  return totalsByType([...tensors.values()].map((tensor) => storageOf(path, tensor)));
}

function totalsByType(tensors: readonly Storage[]): FilesDescription["tensors"] {
  const totals = [...Map.groupBy(tensors, ({ type }) => type)].map(([type, group]) => ({
    type,
    count: group.length,
    bytes: group.reduce((sum, { bytes }) => sum + bytes, 0),
  }));
  return totals.sort((a, b) => b.bytes - a.bytes);
}
