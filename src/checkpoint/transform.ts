import { join, resolve } from "node:path";
import { EngineError } from "../errors.ts";
import { CONFIG_FILE, QUANTIZATION } from "./config.ts";
import { CHUNK_BYTES, InputFile, writeChunks } from "./files.ts";
import { TEXT_PREFIX, textTensorsOf } from "./inventory.ts";
import { type Job, type OnProgress, runJob } from "./job.ts";
import { sortedJson } from "./json-file.ts";
import { folderMetadata, METADATA, MODEL_FILE, WEIGHTS_VERSION } from "./metadata.ts";
import { isWithin, realPath, writeFolder } from "./output-folder.ts";
import { StoredPack } from "./pack.ts";
import { findPack, fingerprint, sideFilesOf } from "./reference.ts";
import type { Metadata, StoredTensor } from "./safetensors.ts";
import { writeSafetensors } from "./safetensors-writer.ts";
import { INDEX_FILE } from "./shards.ts";

export interface TransformOptions {
  readonly reference: string;
  readonly output: string;
}

/** Paths are absolute. */
export interface TransformReport {
  /** The folder in which the pack was found. */
  readonly reference: string;
  readonly output: string;
  readonly tensors: number;
  readonly shards: number;
  readonly config: string;
  readonly index: string;
}

/** Checks a pack and copies its text model, aligned but otherwise unchanged, into a weights folder. */
export function transform(options: TransformOptions & { readonly onProgress?: OnProgress }): TransformReport {
  return runJob(transformJob(options), options.onProgress);
}

export function* transformJob(options: TransformOptions): Job<TransformReport> {
  const reference = findPack(options.reference);
  const output = resolve(options.output);
  checkApart(realPath(options.reference), realPath(output));

  using pack = new StoredPack(reference);
  const sideFiles = sideFilesOf(reference);
  const tensors = textTensorsOf(pack.geometry).map(({ name }) => pack.tensor(name.slice(TEXT_PREFIX.length)));
  const sources = [
    ...pack.shards.files.map(({ path }) => path),
    ...[CONFIG_FILE, ...sideFiles].map((name) => join(reference, name)),
  ];
  const before = sources.map(fingerprint);

  yield* writeFolder({
    output,
    command: "transform",
    bytes: totalBytes(tensors),
    earlierFiles: (directory) => folderMetadata(directory)[METADATA.files]?.split("/") ?? [],
    *fill(directory) {
      yield* writeWeights(directory, pack, tensors, sideFiles);
      const changed = sources.find((path, i) => fingerprint(path) !== before[i]);
      if (changed !== undefined) {
        throw new EngineError(
          "io_failure",
          `${changed} changed during the copy. Try again when nothing is writing to it.`,
        );
      }
    },
  });
  const [config, index] = [CONFIG_FILE, INDEX_FILE].map((name) => join(output, name));
  return { reference, output, tensors: tensors.length, shards: 1, config, index };
}

function* writeWeights(
  directory: string,
  pack: StoredPack,
  tensors: readonly StoredTensor[],
  sideFiles: readonly string[],
): Job<void> {
  const buffer = new Uint8Array(CHUNK_BYTES);
  const write = (name: string, chunks: Iterable<Uint8Array>): void => {
    for (const _ of writeChunks(join(directory, name), chunks));
  };
  for (const name of sideFiles) {
    using source = new InputFile(join(pack.directory, name), "bad_checkpoint");
    write(name, source.chunks(0, source.size, buffer));
  }
  const config = { ...pack.config.json, quantization: QUANTIZATION, quantization_config: undefined };
  write(CONFIG_FILE, [Buffer.from(sortedJson(config))]);
  const index = {
    metadata: { total_size: totalBytes(tensors) },
    weight_map: Object.fromEntries(tensors.map(({ name }) => [name, MODEL_FILE])),
  };
  write(INDEX_FILE, [Buffer.from(sortedJson(index))]);

  yield* writeSafetensors(
    join(directory, MODEL_FILE),
    tensors.map((tensor) => ({ ...tensor, chunks: () => tensor.file.chunks(tensor.name, buffer) })),
    { metadata: outputMetadata(pack, sideFiles) },
  );
}

/** Holds no path or time, so that the same pack always gives the same bytes. */
function outputMetadata(pack: StoredPack, sideFiles: readonly string[]): Metadata {
  const seed = pack.shards.files
    .map(({ metadata }) => metadata[METADATA.syntheticSeed])
    .find((value) => value !== undefined);
  return {
    format: "mlx",
    [METADATA.weightsVersion]: String(WEIGHTS_VERSION),
    [METADATA.files]: [CONFIG_FILE, INDEX_FILE, MODEL_FILE, ...sideFiles].sort().join("/"),
    ...(seed === undefined ? {} : { [METADATA.syntheticSeed]: seed }),
  };
}

function totalBytes(tensors: readonly StoredTensor[]): number {
  return tensors.reduce((sum, { bytes }) => sum + bytes, 0);
}

function checkApart(reference: string, output: string): void {
  if (!isWithin(output, reference) && !isWithin(reference, output)) return;
  const relation = output === reference ? "is" : isWithin(output, reference) ? "lies inside" : "contains";
  throw new EngineError(
    "bad_argument",
    `The output ${output} ${relation} the reference ${reference}. Pass a separate folder as --output.`,
  );
}
