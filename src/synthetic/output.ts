import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { writeNewFile } from "../util/files.ts";
import { hashJob, sha256 } from "../util/hashes.ts";
import type { Job } from "../util/job.ts";
import { writeFolder } from "../util/output-folder.ts";
import { folderMetadata, METADATA, MODEL_FILE } from "../weights/metadata.ts";
import { byteLength } from "../weights/safetensors/file.ts";
import {
  encodeSafetensors,
  type TensorToWrite,
  type WriteOptions,
  writeSafetensors,
} from "../weights/safetensors/writer.ts";
import type { Geometry } from "../weights/types.ts";
import { GEOMETRIES } from "./sizes.ts";

/** A model's files. Its weights are drawn only when they are written. */
export interface SyntheticModel {
  /** Relative to the output. */
  readonly folder: string;
  readonly sideFiles: Readonly<Record<string, string>>;
  readonly tensors: readonly TensorToWrite[];
  /** The real file's `format` metadata. */
  readonly format: string;
  /** Where the real file's data starts, modulo 32. */
  readonly skew: number;
}

/** The models that a run with this seed and size would have written. */
export type EarlierModels = (seed: number, geometry: Geometry) => readonly SyntheticModel[];

/** Writes all of `models` or none. `earlier` lets it recognise an output that has no receipt. */
export function* writeModels(
  output: string,
  seed: number,
  models: readonly SyntheticModel[],
  earlier?: EarlierModels,
): Job<void> {
  const total = models.reduce((sum, model) => sum + weightBytes(model), 0);
  yield* writeFolder({
    output,
    command: "synth",
    bytes: total,
    files: models.flatMap(({ folder, sideFiles }) =>
      [MODEL_FILE, ...Object.keys(sideFiles)].map((name) => join(folder, name)),
    ),
    reconstruct: earlier && ((directory) => redraw(directory, earlier)),
    *fill(directory) {
      let finished = 0;
      for (const model of models) {
        finished += weightBytes(model);
        for (const file of writeModel(join(directory, model.folder), seed, model)) {
          yield { done: Math.max(finished - (file.total - file.done), 0), total };
        }
      }
    },
  });
}

function encodingOf(seed: number, { format, skew }: SyntheticModel): WriteOptions {
  return { metadata: { format, [METADATA.syntheticSeed]: String(seed) }, skew };
}

function* writeModel(directory: string, seed: number, model: SyntheticModel): Job<void> {
  mkdirSync(directory, { recursive: true });
  for (const [name, text] of Object.entries(model.sideFiles))
    writeNewFile(join(directory, name), [Buffer.from(text)]);
  yield* writeSafetensors(join(directory, MODEL_FILE), model.tensors, encodingOf(seed, model));
}

/** A synthetic file names its seed and its length gives away its size, so it can be drawn again and hashed. */
function* redraw(directory: string, earlier: EarlierModels): Job<Map<string, string>> {
  const hashes = new Map<string, string>();
  const seed = Number(folderMetadata(directory)[METADATA.syntheticSeed]);
  if (!Number.isSafeInteger(seed) || seed < 0) return hashes;
  for (const geometry of Object.values(GEOMETRIES)) {
    for (const model of earlier(seed, geometry)) {
      const { bytes: total, chunks } = encodeSafetensors(model.tensors, encodingOf(seed, model));
      const path = join(model.folder, MODEL_FILE);
      if (Bun.file(join(directory, path)).size !== total) continue;
      hashes.set(path, yield* hashJob(chunks(), total));
      for (const [name, text] of Object.entries(model.sideFiles))
        hashes.set(join(model.folder, name), sha256(text));
    }
    if (hashes.size > 0) break;
  }
  return hashes;
}

function weightBytes({ tensors }: SyntheticModel): number {
  return tensors.reduce((sum, tensor) => sum + byteLength(tensor), 0);
}
