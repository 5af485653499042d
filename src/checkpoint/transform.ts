import { mkdirSync, statSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { EngineError } from "../errors.ts";
import { CONFIG_FILE, QUANTIZATION } from "./config.ts";
import { findOwnDrafter, OWN_DRAFTER_FILE } from "./drafter-files.ts";
import { CHUNK_BYTES, InputFile, writeChunks } from "./files.ts";
import { TEXT_PREFIX, textTensorsOf } from "./inventory.ts";
import { type Job, type OnProgress, runJob } from "./job.ts";
import { sortedJson } from "./json-file.ts";
import { folderMetadata, METADATA, MODEL_FILE, WEIGHTS_VERSION } from "./metadata.ts";
import { isWithin, realPath, writeFolder } from "./output-folder.ts";
import { StoredPack } from "./pack.ts";
import { findPack, fingerprint, sideFilesOf } from "./reference.ts";
import { type Metadata, SafetensorsFile, type StoredTensor } from "./safetensors.ts";
import { writeSafetensors } from "./safetensors-writer.ts";
import { INDEX_FILE, indexJson } from "./shards.ts";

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
  const sideFiles = [...sideFilesOf(reference), ...ownDrafterFiles(reference)];
  const tensors = textTensorsOf(pack.geometry).map(({ name }) => pack.tensor(name.slice(TEXT_PREFIX.length)));
  const sources = [
    ...pack.shards.files.map(({ path }) => path),
    ...[CONFIG_FILE, ...sideFiles].map((name) => join(reference, name)),
  ];
  const before = sources.map(fingerprint);

  yield* writeFolder({
    output,
    command: "transform",
    bytes: sideFiles.reduce(
      (sum, name) => sum + (statSync(join(reference, name), { throwIfNoEntry: false })?.size ?? 0),
      totalBytes(tensors),
    ),
    earlierFiles,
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

/** The pack's own MTP head travels unchanged. Whether it fits is checked when it is opened. */
function ownDrafterFiles(reference: string): string[] {
  if (findOwnDrafter(reference) === undefined) return [];
  using _ = new SafetensorsFile(join(reference, OWN_DRAFTER_FILE));
  return [OWN_DRAFTER_FILE];
}

/** The metadata's list is separated by slashes, so the head goes by the name of its folder. */
function listedName(file: string): string {
  return file.split("/")[0];
}

function earlierFiles(directory: string): string[] {
  const names = folderMetadata(directory)[METADATA.files]?.split("/") ?? [];
  return names.map((name) => (name === listedName(OWN_DRAFTER_FILE) ? OWN_DRAFTER_FILE : name));
}

function* writeWeights(
  directory: string,
  pack: StoredPack,
  tensors: readonly StoredTensor[],
  sideFiles: readonly string[],
): Job<void> {
  const buffer = new Uint8Array(CHUNK_BYTES);
  const write = (name: string, chunks: Iterable<Uint8Array>): void => {
    mkdirSync(dirname(join(directory, name)), { recursive: true });
    for (const _ of writeChunks(join(directory, name), chunks));
  };
  for (const name of sideFiles) {
    using source = new InputFile(join(pack.directory, name), "bad_checkpoint");
    write(name, source.chunks(0, source.size, buffer));
  }
  const config = { ...pack.config.json, quantization: QUANTIZATION, quantization_config: undefined };
  write(CONFIG_FILE, [Buffer.from(sortedJson(config))]);
  write(INDEX_FILE, [Buffer.from(indexJson(tensors))]);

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
    [METADATA.files]: [CONFIG_FILE, INDEX_FILE, MODEL_FILE, ...sideFiles.map(listedName)].sort().join("/"),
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
