import { CONV_TAPS, DELTA_HEAD } from "../weights/kernel-sizes.ts";
import { layerPattern, QWEN3_5_HEAD } from "../weights/text-config.ts";
import type { Geometry } from "../weights/types.ts";
import type { VisionGeometry } from "../weights/vision-types.ts";

const DELTA_NET = { keyHeads: 16, valueHeads: 48, headDim: DELTA_HEAD, convTaps: CONV_TAPS };

const BONSAI_27B: Geometry = {
  architecture: "qwen3_5",
  format: "ternary",
  tiedHead: false,
  vocab: 248320,
  hidden: 5120,
  intermediate: 17408,
  layers: layerPattern(64, 4),
  normEpsilon: 1e-6,
  maxPositions: 262144,
  attention: {
    heads: 24,
    kvHeads: 4,
    headDim: QWEN3_5_HEAD,
    ropeDim: 64,
    ropeTheta: 1e7,
    ropeSections: [11, 11, 10],
  },
  deltaNet: DELTA_NET,
};

/** The real head ratios, with input widths of one, two and three Hadamard blocks. */
const TINY: Geometry = {
  ...BONSAI_27B,
  vocab: 1024,
  hidden: 2048,
  intermediate: 1024,
  layers: layerPattern(4, 4),
  attention: { ...BONSAI_27B.attention, heads: 12, kvHeads: 2 },
  deltaNet: { ...DELTA_NET, keyHeads: 8, valueHeads: 24 },
};

export const GEOMETRIES = { tiny: TINY, "27b": BONSAI_27B } as const;

/** The real vision tower, for a text model of this geometry. */
export function realTower({ hidden }: Geometry): VisionGeometry {
  return { blocks: 27, hidden: 1152, heads: 16, intermediate: 4304, positionSide: 48, output: hidden };
}

/** The real head size, and like the real tower an MLP whose width is an odd multiple of 16. */
export function tinyTower({ hidden }: Geometry): VisionGeometry {
  return { blocks: 3, hidden: 144, heads: 2, intermediate: 208, positionSide: 12, output: hidden };
}

export type SyntheticSize = keyof typeof GEOMETRIES;

export function isSyntheticSize(name: string): name is SyntheticSize {
  return Object.hasOwn(GEOMETRIES, name);
}
