import { statSync } from "node:fs";
import { join } from "node:path";
import { CONFIG_FILE } from "./config.ts";
import { findOwnHead, OWN_DRAFTER_FILE } from "./drafter-files.ts";
import { CHUNK_BYTES, InputFile } from "./files.ts";
import { TEXT_PREFIX, textTensorsOf } from "./inventory.ts";
import { METADATA } from "./metadata.ts";
import type { StoredPack } from "./pack.ts";
import { sideFilesOf } from "./reference.ts";
import { SafetensorsFile } from "./safetensors.ts";
import type { TensorToWrite } from "./safetensors-writer.ts";

export interface SideFile {
  readonly name: string;
  readonly bytes: number;
  readonly chunks: () => Iterable<Uint8Array>;
}

/** What a weights folder gets from a model, beside its config. Nothing is read until its chunks are asked for. */
export interface PackContent extends Disposable {
  /** The files that must not change meanwhile. */
  readonly sources: readonly string[];
  readonly sideFiles: readonly SideFile[];
  readonly tensors: readonly TensorToWrite[];
  /** Of a synthetic model. */
  readonly seed: string | undefined;
}

/** An MLX pack's text tensors and side files, unchanged. */
export function storedContent(pack: StoredPack): PackContent {
  const { directory, shards } = pack;
  const buffer = new Uint8Array(CHUNK_BYTES);
  const copies = new Map(sideFilesOf(directory).map((name) => [name, join(directory, name)]));
  const head = findOwnHead(directory);
  if (head !== undefined) {
    // Whether the head fits is checked when it is opened.
    using _ = new SafetensorsFile(head);
    copies.set(OWN_DRAFTER_FILE, head);
  }
  return {
    sources: [...shards.files.map(({ path }) => path), join(directory, CONFIG_FILE), ...copies.values()],
    sideFiles: [...copies].map(([name, path]) => ({
      name,
      bytes: statSync(path, { throwIfNoEntry: false })?.size ?? 0,
      *chunks() {
        using source = new InputFile(path, "bad_checkpoint");
        yield* source.chunks(0, source.size, buffer);
      },
    })),
    tensors: textTensorsOf(pack.geometry).map(({ name }) => {
      const tensor = pack.tensor(name.slice(TEXT_PREFIX.length));
      return { ...tensor, chunks: () => tensor.file.chunks(name, buffer) };
    }),
    seed: shards.files
      .map(({ metadata }) => metadata[METADATA.syntheticSeed])
      .find((seed) => seed !== undefined),
    [Symbol.dispose]() {},
  };
}
