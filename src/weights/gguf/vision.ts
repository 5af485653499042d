// A GGUF's vision tower. Names and layout are those that llama.cpp's converter writes for `Qwen3VLVisionModel`.

import { statSync } from "node:fs";
import { basename, dirname } from "node:path";
import { z } from "zod";
import { EngineError } from "../../util/errors.ts";
import { count, quote } from "../../util/json-file.ts";
import { checkHalves, roundToF16 } from "../floats.ts";
import { VISION_SETTINGS, visionConfigOf, visionTensorsOf } from "../vision.ts";
import type { VisionSource } from "../vision-types.ts";
import type { BlockFile, BlockTensor } from "./block-file.ts";
import { FLOAT_TYPES, type FloatType, readValues } from "./float-blocks.ts";
import { readKeys, requireKeys } from "./keys.ts";
import { visionName } from "./names.ts";
import { blockFilesIn, VISION_FILE } from "./open.ts";

const PROJECTOR = "qwen3vl_merger";
const PATCH_WEIGHT = "patch_embed.proj.weight";
const { in_channels: CHANNELS, patch_size: PATCH, temporal_patch_size: FRAMES } = VISION_SETTINGS;

const TOWER_KEYS = {
  block_count: count,
  embedding_length: count,
  feed_forward_length: count,
  projection_dim: count,
  image_size: count,
  "attention.head_count": count,
  is_deepstack_layers: z.array(z.literal(false)).optional(),
};

/** The mmproj file beside a model: the one whose name shares most leading words with it, and then the largest. */
export function findVisionFile(model: string): string | undefined {
  const wordsOf = (path: string): string[] =>
    basename(path)
      .toLowerCase()
      .replace(/\.\w+$/, "")
      .split("-")
      .filter((word) => !VISION_FILE.test(word));
  const words = wordsOf(model);
  const candidates = blockFilesIn(dirname(model))
    .filter((path) => VISION_FILE.test(basename(path)))
    .map((path) => ({
      path,
      shared: [...wordsOf(path), ""].findIndex((word, i) => word !== words[i]),
      size: statSync(path, { throwIfNoEntry: false })?.size ?? 0,
    }));
  return candidates.sort((a, b) => b.shared - a.shared || b.size - a.size)[0]?.path;
}

/** The tower of an mmproj file. `textHidden` is the width of the model that it feeds, if that is known. */
export function visionOf(file: BlockFile, textHidden?: number): VisionSource {
  const projector = file.metadata["clip.projector_type"] ?? file.metadata["clip.vision.projector_type"];
  if (projector !== PROJECTOR) {
    throw new EngineError(
      "unsupported_model",
      `${file.path} has the projector ${quote(projector)}, not "${PROJECTOR}". Put this model's own mmproj file ` +
        "beside it.",
    );
  }
  requireKeys(file, "clip", {
    use_gelu: true,
    "vision.patch_size": PATCH,
    "vision.spatial_merge_size": VISION_SETTINGS.spatial_merge_size,
  });
  const keys = readKeys(file, "clip.vision", TOWER_KEYS);
  const parsed = {
    depth: keys.block_count,
    hidden_size: keys.embedding_length,
    num_heads: keys["attention.head_count"],
    intermediate_size: keys.feed_forward_length,
    num_position_embeddings: (keys.image_size / PATCH) ** 2,
    out_hidden_size: keys.projection_dim,
  };
  const config = visionConfigOf(file.path, { vision_config: parsed }, textHidden ?? keys.projection_dim);

  const tower = new Map<string, BlockTensor<FloatType>[]>();
  for (const { name, shape } of visionTensorsOf(config)) {
    const stored = visionName(name);
    const frame = [config.hidden, CHANNELS, PATCH, PATCH];
    const parts =
      name === PATCH_WEIGHT
        ? [stored, `${stored}.1`].map((part) => file.take(part, frame, FLOAT_TYPES))
        : [file.take(stored, shape, FLOAT_TYPES)];
    tower.set(name, parts);
  }
  return {
    config,
    halves(name): Uint16Array {
      const parts = tower.get(name);
      if (!parts) throw new RangeError(`The vision tower has no tensor ${name}.`);
      const values = parts.map((part) => readValues(part));
      const whole = name === PATCH_WEIGHT ? joinFrames(values) : values[0];
      return checkHalves(`${file.path}: tensor ${parts[0].name}`, roundToF16(whole));
    },
  };
}

/** [output, channel, pixel] for each frame, as [output, frame, pixel, channel]. */
function joinFrames(frames: readonly Float32Array[]): Float32Array {
  const pixels = PATCH * PATCH;
  return new Float32Array(FRAMES * frames[0].length).map((_, i) => {
    const [channel, pixel] = [i % CHANNELS, Math.floor(i / CHANNELS) % pixels];
    const plane = Math.floor(i / (CHANNELS * pixels));
    return frames[plane % FRAMES][(Math.floor(plane / FRAMES) * CHANNELS + channel) * pixels + pixel];
  });
}
