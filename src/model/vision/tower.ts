import { type Backend, upload } from "../../graph/backend.ts";
import { Graph } from "../../graph/graph.ts";
import type { Tensor } from "../../graph/tensor.ts";
import { byteLength } from "../../weights/safetensors/file.ts";
import { visionTensorsOf } from "../../weights/vision.ts";
import type { VisionGeometry, VisionSource } from "../../weights/vision-types.ts";
import { type Image, type ImageEncoder, MAX_IMAGE_TOKENS } from "./image.ts";
import { PATCH_VALUES, patchPositions, patchTurns, patchValues, TOKEN_PATCHES } from "./inputs.ts";
import { loadVisionWeights, type VisionBlock, type VisionWeights } from "./weights.ts";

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
function encode(
  backend: Backend,
  w: VisionWeights,
  { hidden, heads }: VisionGeometry,
  image: Image,
): Float32Array {
  const g = new Graph();
  const patches = image.rows * image.columns * TOKEN_PATCHES;
  const [values, positions, turns] = [PATCH_VALUES, hidden, hidden / heads].map((width) =>
    g.input(patches, width),
  );
  const features = g.output(tower(g, w, values, positions, turns));
  using program = backend.compile(g);
  program.write(values, patchValues(image));
  program.write(positions, patchPositions(image, w.positions));
  program.write(turns, patchTurns(image, turns.width));
  program.run();
  return program.read(features, new Float32Array(features.rows * features.width));
}

export function loadVisionTower(backend: Backend, source: VisionSource): ImageEncoder & Disposable {
  using loading = new DisposableStack();
  const weights = loadVisionWeights(source, (data) => loading.use(upload(backend, data)));
  const { geometry } = source;
  const buffers = loading.move();
  return {
    encode: (image) => encode(backend, weights, geometry, image),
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
    working: 4 * MAX_IMAGE_TOKENS * TOKEN_PATCHES * (2 * widest + 6 * hidden),
  };
}
