import { byteLength } from "../checkpoint/safetensors.ts";
import { visionTensorsOf } from "../checkpoint/vision.ts";
import type { VisionGeometry, VisionSource } from "../checkpoint/vision-types.ts";
import { type Backend, upload } from "../graph/backend.ts";
import { Graph } from "../graph/graph.ts";
import type { Tensor } from "../graph/tensor.ts";
import { PATCH_HEAD } from "../graph/vision-ops.ts";
import { MAX_PICTURE_TOKENS, type Picture, type PictureEncoder } from "./picture.ts";
import { PATCH_VALUES, patchPositions, patchTurns, patchValues, TOKEN_PATCHES } from "./vision-inputs.ts";
import { loadVisionWeights, type VisionBlock, type VisionWeights } from "./vision-weights.ts";

/** One pre-norm block. x: [patches, hidden] → [patches, hidden]. */
function block(g: Graph, x: Tensor, { norm, qkv, proj, mlp }: VisionBlock, turns: Tensor): Tensor {
  const h = g.linear(g.patchAttention(g.linear(g.layerNorm(x, norm), qkv), turns), proj, x);
  return g.linear(g.linear(g.layerNorm(h, mlp.norm), mlp.fc1), mlp.fc2, h);
}

/** [patches, ...] → [tokens, output]. */
function tower(g: Graph, w: VisionWeights, values: Tensor, positions: Tensor, turns: Tensor): Tensor {
  const embedded = w.frames.reduce((sum, frame) => g.linear(values, frame, sum), positions);
  const x = w.blocks.reduce((h, weights) => block(g, h, weights, turns), embedded);
  return g.linear(g.linear(g.layerNorm(x, w.merger.norm, TOKEN_PATCHES), w.merger.fc1), w.merger.fc2);
}

/** Sizes rarely repeat, and recording costs far less than running, so no program is kept. */
function encode(backend: Backend, w: VisionWeights, hidden: number, picture: Picture): Float32Array {
  const g = new Graph();
  const patches = picture.rows * picture.columns * TOKEN_PATCHES;
  const [values, positions, turns] = [PATCH_VALUES, hidden, PATCH_HEAD].map((width) =>
    g.input(patches, width),
  );
  const features = g.output(tower(g, w, values, positions, turns));
  using program = backend.compile(g);
  program.write(values, patchValues(picture));
  program.write(positions, patchPositions(picture, w.positions));
  program.write(turns, patchTurns(picture));
  program.run();
  return program.read(features, new Float32Array(features.rows * features.width));
}

export function loadVisionTower(backend: Backend, source: VisionSource): PictureEncoder & Disposable {
  using loading = new DisposableStack();
  const weights = loadVisionWeights(source, (data) => loading.use(upload(backend, data)));
  const { hidden } = source.geometry;
  const buffers = loading.move();
  return {
    encode: (picture) => encode(backend, weights, hidden, picture),
    [Symbol.dispose]: () => buffers.dispose(),
  };
}

/** Upper bounds on device memory. `working` is held only while an image is encoded. */
export function visionBytes(geometry: VisionGeometry): { weights: number; working: number } {
  const { hidden, intermediate, output } = geometry;
  const widest = Math.max(intermediate, 3 * hidden, output / TOKEN_PATCHES, PATCH_VALUES);
  return {
    weights: visionTensorsOf(geometry).reduce(
      (sum, spec) => sum + byteLength(spec) * (spec.shape.length > 1 ? 1 : 2),
      0,
    ),
    working: 4 * MAX_PICTURE_TOKENS * TOKEN_PATCHES * (2 * widest + 6 * hidden),
  };
}
