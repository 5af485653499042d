// Whole ternary layers with no mixer. A back end may run several of their matmuls in one launch.

import type { Graph } from "../graph.ts";
import type { Norm, Rotation } from "../ops.ts";
import type { DeviceBuffer, Matrix, Tensor } from "../tensor.ts";
import { type Case, type Rig, sliceRows } from "./case.ts";

/** The widths of a mixer's output, the residual stream, the MLP and the delta net's gates, and of the last matmul. */
export interface LayerShape {
  readonly mixed: number;
  readonly hidden: number;
  readonly inner: number;
  readonly side: number;
  readonly outputs: number;
}

export interface LayerWeights {
  rotation(width: number): Rotation;
  matrix(outputs: number, inputs: number, gateUp?: boolean): Matrix;
  norm(width: number): Norm;
  floats(count: number): DeviceBuffer;
}

interface LayerResults {
  /** The residual stream before the MLP, and after it. */
  readonly middle: Tensor;
  readonly stream: Tensor;
  readonly projected: Tensor;
  readonly side: Tensor | undefined;
}

export function randomWeights(rig: Rig): LayerWeights {
  return {
    rotation: (width) => rig.rotation(width),
    matrix(outputs, inputs, gateUp) {
      const [first, second] = [0, 1].map(() => rig.ternary(outputs / 2, inputs));
      const matrix = rig.backend.loadMatrix(
        gateUp ? { gate: first, up: second } : { stacked: [first, second] },
      );
      rig.own(matrix.buffer);
      return matrix;
    },
    norm: (width) => rig.norm(width),
    floats: (count) => rig.buffer(rig.random.normals(count)),
  };
}

/** What records `count` layers, from a mixer's output and the residual stream. */
export function layersOf(
  make: LayerWeights,
  { mixed, hidden, inner, side, outputs }: LayerShape,
  count: number,
): (g: Graph, x: Tensor, residual: Tensor) => LayerResults[] {
  const rotations = new Map([mixed, hidden, inner].map((width) => [width, make.rotation(width)]));
  const layers = Array.from({ length: count }, (_, i) => ({
    out: make.matrix(hidden, mixed),
    gateUp: make.matrix(2 * inner, hidden, true),
    down: make.matrix(hidden, inner),
    nextIn: make.matrix(i + 1 < count ? mixed : outputs, hidden),
    norms: [make.norm(hidden), make.norm(hidden)],
    gates: side > 0 ? make.floats(side * hidden) : undefined,
  }));
  return (g, x, residual) => {
    const rotated = (input: Tensor, norm?: Norm) =>
      g.rotate(input, rotations.get(input.width) as Rotation, "decode", norm && { kind: "norm", norm });
    let [projected, stream] = [x, residual];
    return layers.map(({ out, gateUp, down, nextIn, norms, gates }) => {
      const middle = g.matmul(rotated(projected), out, stream);
      stream = g.matmul(rotated(g.matmul(rotated(middle, norms[0]), gateUp)), down, middle);
      projected = g.matmul(rotated(stream, norms[1]), nextIn);
      return { middle, stream, projected, side: gates && g.normProject(stream, norms[1], gates) };
    });
  };
}

/** One row has the bits that it has in a batch. */
export function layerCase(shape: LayerShape): Case {
  return {
    name: `a layer of ${shape.hidden} x ${shape.inner}: a row is the same alone`,
    large: true,
    pairs: (rig) => {
      const record = layersOf(randomWeights(rig), shape, 1);
      const [x, residual] = [shape.mixed, shape.hidden].map((width) => rig.random.normals(2 * width));
      const [alone, both] = [1, 2].map((rows) =>
        rig.evaluate({ rows, rowCount: rig.backend.bucket(rows, "decode") }, (g, input) => {
          const given = [
            input(sliceRows(x, shape.mixed, 0, rows)),
            input(sliceRows(residual, shape.hidden, 0, rows)),
          ];
          const [{ stream, projected, side }] = record(g, given[0], given[1]);
          return g.concat([stream, projected, side as Tensor]);
        }),
      );
      return [[alone, both.subarray(0, alone.length)]];
    },
  };
}
