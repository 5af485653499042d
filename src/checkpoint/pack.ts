import { join, resolve } from "node:path";
import { EngineError } from "../errors.ts";
import { CONFIG_FILE, type PackConfig, readConfig, readStopTokens } from "./config.ts";
import { isDirectory } from "./files.ts";
import { checkInventory, packedModulesOf, TEXT_PREFIX } from "./inventory.ts";
import { METADATA } from "./metadata.ts";
import { checkStoredSigns, ROTATION_BLOCK, readRotation, type Signs } from "./rotation.ts";
import type { StoredTensor } from "./safetensors.ts";
import { openShards, type Shards } from "./shards.ts";
import { StoredTernary } from "./ternary.ts";
import type { Geometry, Pack, TernarySource } from "./types.ts";
import { storedVision, VISION_PREFIX, visionGeometryOf } from "./vision.ts";
import type { VisionSource } from "./vision-types.ts";

/** Opens a downloaded pack or a transformed weights folder, and checks all but the weights' values. */
export function openPack(directory: string): Pack {
  return new StoredPack(resolve(directory));
}

/** A `Pack` that also shows its files, for the code that copies them. */
export class StoredPack implements Pack {
  readonly config: PackConfig;
  readonly geometry: Geometry;
  readonly stopTokens: readonly number[];
  readonly shards: Shards;
  readonly synthetic: boolean;
  readonly rotationBlock = ROTATION_BLOCK;
  readonly vision?: () => VisionSource;
  private readonly rotation: Signs;

  constructor(readonly directory: string) {
    if (!isDirectory(directory)) {
      throw new EngineError(
        "bad_checkpoint",
        `There is no folder ${directory}. Name the folder that holds the model's config.json, or write a ` +
          "random model with `mlxfast synth`.",
      );
    }
    this.config = readConfig(directory);
    this.geometry = this.config.geometry;
    this.stopTokens = readStopTokens(directory, this.config);
    const modules = packedModulesOf(this.geometry);
    this.rotation = readRotation(directory, modules);

    using stack = new DisposableStack();
    this.shards = stack.use(openShards(directory));
    this.synthetic = this.shards.files.some(({ metadata }) => METADATA.syntheticSeed in metadata);
    checkInventory(this.shards, this.geometry);
    for (const { path, inputs } of modules)
      checkStoredSigns(this.tensor(`${path}.signs`), this.signs(inputs));
    if (this.shards.tensors.keys().some((name) => name.startsWith(VISION_PREFIX))) {
      const path = join(directory, CONFIG_FILE);
      this.vision = () =>
        storedVision(
          path,
          visionGeometryOf(path, this.config.json, this.geometry.hidden),
          this.shards.tensors,
        );
    }
    stack.move();
  }

  signs(width: number): Float32Array {
    const signs = this.rotation.get(width);
    if (!signs) throw new RangeError(`No module of ${this.directory} has ${width} inputs.`);
    return signs.slice();
  }

  floats(name: string): Float32Array {
    const tensor = this.tensor(name);
    const values = tensor.file.floats(tensor.name);
    for (let i = 0; i < values.length; i++) {
      if (Number.isFinite(values[i])) continue;
      throw new EngineError(
        "bad_checkpoint",
        `${tensor.file.path}: tensor ${tensor.name} has ${values[i]} at index ${i}. The file is damaged; download it again.`,
      );
    }
    return values;
  }

  ternary(path: string): TernarySource {
    return new StoredTernary(
      this.tensor(`${path}.weight`),
      this.tensor(`${path}.scales`),
      this.tensor(`${path}.biases`),
    );
  }

  /** `name` has no `language_model.` prefix. */
  tensor(name: string): StoredTensor {
    const tensor = this.shards.tensors.get(TEXT_PREFIX + name);
    if (!tensor) throw new RangeError(`${this.directory} has no tensor ${TEXT_PREFIX}${name}.`);
    return tensor;
  }

  [Symbol.dispose](): void {
    this.shards[Symbol.dispose]();
  }
}
