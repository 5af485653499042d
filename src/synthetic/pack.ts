import { writeFileSync } from "node:fs";
import { join } from "node:path";
import { CONFIG_FILE, checkConfig, GENERATION_CONFIG_FILE } from "../checkpoint/config.ts";
import { packedModulesOf } from "../checkpoint/inventory.ts";
import { type Job, type OnProgress, runJob } from "../checkpoint/job.ts";
import { sortedJson } from "../checkpoint/json-file.ts";
import { folderMetadata, METADATA, MODEL_FILE } from "../checkpoint/metadata.ts";
import { writeFolder } from "../checkpoint/output-folder.ts";
import { ROTATION_FILE, rotationManifest } from "../checkpoint/rotation.ts";
import { byteLength } from "../checkpoint/safetensors.ts";
import { writeSafetensors } from "../checkpoint/safetensors-writer.ts";
import type { Geometry } from "../checkpoint/types.ts";
import { EngineError } from "../errors.ts";
import { CHAT_TEMPLATE } from "./chat-template.ts";
import { configJson, generationConfigJson } from "./config.ts";
import { GEOMETRIES, type SyntheticSize } from "./sizes.ts";
import { tokenizerConfigJson, tokenizerJson } from "./tokenizer.ts";
import { randomSigns, randomTensors } from "./weights.ts";

/** Every tensor of the real file starts at 6 modulo 32. */
const REAL_SKEW = 6;

export interface SynthOptions {
  /** A named size, or any geometry that `openPack` accepts. */
  readonly size: SyntheticSize | Geometry;
  readonly seed: number;
  readonly output: string;
}

/** Writes a random text model in the format of the real pack. Size and seed fix every byte. */
export function writeSyntheticPack(options: SynthOptions & { readonly onProgress?: OnProgress }): void {
  runJob(synthJob(options), options.onProgress);
}

export function* synthJob({ size, seed, output }: SynthOptions): Job<void> {
  if (!Number.isSafeInteger(seed) || seed < 0) {
    throw new EngineError("bad_argument", `The seed is ${seed}. Use a whole number from 0 to 2^53 - 1.`);
  }
  const geometry = typeof size === "string" ? GEOMETRIES[size] : size;
  const config = checkConfig("The synthetic geometry", configJson(geometry));
  const signs = randomSigns(geometry, seed);
  const tensors = randomTensors(geometry, seed, signs);
  const sideFiles: Record<string, string> = {
    [CONFIG_FILE]: sortedJson(config.json),
    [GENERATION_CONFIG_FILE]: sortedJson(generationConfigJson(geometry)),
    [ROTATION_FILE]: sortedJson(rotationManifest(packedModulesOf(geometry), signs)),
    "tokenizer.json": JSON.stringify(tokenizerJson(geometry.vocab)),
    "tokenizer_config.json": sortedJson(tokenizerConfigJson(geometry.vocab, geometry.maxPositions)),
    "chat_template.jinja": CHAT_TEMPLATE,
  };
  yield* writeFolder({
    output,
    command: "synth",
    bytes: tensors.reduce((sum, tensor) => sum + byteLength(tensor), 0),
    earlierFiles: (directory) =>
      METADATA.syntheticSeed in folderMetadata(directory) ? [MODEL_FILE, ...Object.keys(sideFiles)] : [],
    *fill(directory) {
      for (const [name, text] of Object.entries(sideFiles)) writeFileSync(join(directory, name), text);
      const metadata = { format: "mlx", [METADATA.syntheticSeed]: String(seed) };
      yield* writeSafetensors(join(directory, MODEL_FILE), tensors, { metadata, skew: REAL_SKEW });
    },
  });
}
