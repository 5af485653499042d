import { type Activation, PATCH_HEADS, PATCH_QUERY_STEP } from "../vision-ops.ts";
import { type Case, F16_ERROR, F32_ERROR, type Rig, sliceRows } from "./case.ts";

function layerNormCase(rows: number, width: number, joined: number): Case {
  return {
    name: `layer norm, ${rows} x ${width}, ${joined} to a row`,
    large: rows * width > 4096,
    tolerance: F32_ERROR,
    run: (rig) => {
      const x = rig.random.normals(rows * width, 5e4, 1e4);
      const norm = { ...rig.norm(width), shift: rig.buffer(rig.random.normals(width)) };
      return [rig.evaluate({ rows }, (g, input) => g.layerNorm(input(x), norm, joined))];
    },
  };
}

function randomLayer(rig: Rig, inputs: number, outputs: number, activation: Activation, biasSize = 1) {
  const weights = rig.buffer(Float16Array.from(rig.random.normals(outputs * inputs, 0, inputs ** -0.5)));
  return { weights, biases: rig.buffer(rig.random.normals(outputs, 0, biasSize)), activation };
}

export function linearCase(
  rows: number,
  inputs: number,
  outputs: number,
  activation: Activation,
  adds = false,
): Case {
  return {
    name: `F16 linear layer, ${rows} x ${inputs} -> ${outputs}, ${activation}${adds ? ", residual" : ""}`,
    large: rows * inputs * outputs > 1e5,
    tolerance: F16_ERROR,
    run: (rig) => {
      const layer = randomLayer(rig, inputs, outputs, activation);
      const [x, residual] = [inputs, outputs].map((width) => rig.random.normals(rows * width));
      return [
        rig.evaluate({ rows }, (g, input) => g.linear(input(x), layer, adds ? input(residual) : undefined)),
      ];
    },
  };
}

const EXTREME_ROWS: Case = {
  name: "F16 linear layer on rows above and below the range of F16",
  tolerance: F16_ERROR,
  run: (rig) => {
    const sizes = [1e7, 1e-9, 0, 1];
    const [inputs, outputs] = [48, 16];
    const layer = randomLayer(rig, inputs, outputs, "none", 0);
    const x = rig.random
      .normals(sizes.length * inputs)
      .map((value, i) => value * sizes[Math.floor(i / inputs)]);
    const out = rig.evaluate({ rows: sizes.length }, (g, input) => g.linear(input(x), layer));
    return sizes.map((_, row) => sliceRows(out, outputs, row, row + 1));
  },
};

/** The two forms differ by at most 5e-4, which only inputs that F16 holds exactly can show. */
function activationCase(activation: Activation): Case {
  return {
    name: `${activation} from -12 to 12`,
    tolerance: F32_ERROR,
    run: (rig) => {
      const [inputs, outputs] = [16, 96];
      const weights = rig.buffer(new Float16Array(outputs * inputs));
      const biases = rig.buffer(Float32Array.from({ length: outputs }, (_, i) => i / 4 - 12));
      const x = new Float32Array(inputs);
      return [rig.evaluate({ rows: 1 }, (g, input) => g.linear(input(x), { weights, biases, activation }))];
    },
  };
}

/** `lean` is added to queries and taken from keys, so that every score is below that of a padding key. */
function attentionCase(
  headDim: number,
  rows: number,
  heads: number,
  lean = 0,
  first = 0,
  queries = rows,
): Case {
  return {
    name: `patch attention, ${rows} rows of ${heads} heads of ${headDim}${lean ? ", low scores" : ""}${first ? ", some queries" : ""}`,
    large: rows * heads > 100,
    tolerance: F16_ERROR,
    run: (rig) => {
      const [width, pairs] = [heads * headDim, headDim / 2];
      const means = [lean, -lean, 0];
      const qkv = rig.random
        .normals(rows * 3 * width, 0, 1.2)
        .map((v, i) => v + means[Math.floor(i / width) % 3]);
      const cosSin = new Float32Array(rows * headDim);
      for (let i = 0; i < rows * pairs; i++) {
        const [angle, at] = [rig.random.uniform(0, lean ? 0.1 : 7), i + Math.floor(i / pairs) * pairs];
        [cosSin[at], cosSin[at + pairs]] = [Math.cos(angle), Math.sin(angle)];
      }
      return [
        rig.evaluate({ rows }, (g, input) => g.patchAttention(input(qkv), input(cosSin), first, queries)),
      ];
    },
  };
}

export const VISION_CASES: readonly Case[] = [
  layerNormCase(4, 144, 4),
  layerNormCase(13, 1152, 1),
  linearCase(9, 80, 48, "geluTanh", true),
  linearCase(133, 144, 208, "none", true),
  linearCase(5, 1152, 4304, "geluTanh"),
  linearCase(36, 4304, 144, "geluErf", true),
  EXTREME_ROWS,
  activationCase("geluTanh"),
  activationCase("geluErf"),
  ...PATCH_HEADS.flatMap((headDim) => [
    attentionCase(headDim, 36, 1),
    attentionCase(headDim, 4, 2, 1),
    attentionCase(headDim, 20, 16),
    attentionCase(headDim, 128, 2),
    attentionCase(headDim, 276, 2),
    attentionCase(headDim, 164, 2, 0, PATCH_QUERY_STEP, 20),
  ]),
];
