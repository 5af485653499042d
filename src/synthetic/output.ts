import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import type { Job } from "../util/job.ts";
import { writeFolder } from "../util/output-folder.ts";
import { folderMetadata, METADATA, MODEL_FILE } from "../weights/metadata.ts";
import { byteLength } from "../weights/safetensors/file.ts";
import { type TensorToWrite, writeSafetensors } from "../weights/safetensors/writer.ts";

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

/** Writes all of `models` or none. Of what `output` holds, only synthetic `replaceable` models may be lost. */
export function* writeModels(
  output: string,
  seed: number,
  models: readonly SyntheticModel[],
  replaceable: readonly SyntheticModel[] = models,
): Job<void> {
  const total = models.reduce((sum, model) => sum + weightBytes(model), 0);
  yield* writeFolder({
    output,
    command: "synth",
    bytes: total,
    earlierFiles: (directory) =>
      replaceable
        .filter(({ folder }) => METADATA.syntheticSeed in folderMetadata(join(directory, folder)))
        .flatMap(({ folder, sideFiles }) =>
          [MODEL_FILE, ...Object.keys(sideFiles)].map((name) => join(folder, name)),
        ),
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

function* writeModel(directory: string, seed: number, model: SyntheticModel): Job<void> {
  const { sideFiles, tensors, format, skew } = model;
  mkdirSync(directory, { recursive: true });
  for (const [name, text] of Object.entries(sideFiles)) writeFileSync(join(directory, name), text);
  const metadata = { format, [METADATA.syntheticSeed]: String(seed) };
  yield* writeSafetensors(join(directory, MODEL_FILE), tensors, { metadata, skew });
}

function weightBytes({ tensors }: SyntheticModel): number {
  return tensors.reduce((sum, tensor) => sum + byteLength(tensor), 0);
}
