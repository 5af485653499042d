import type { Backend } from "../backend.ts";
import { DELTA_HEAD, type HadamardBlock, type Prologue } from "../ops.ts";
import type { Phase } from "../tensor.ts";
import { ACTIVATION_ERROR, type Case, concat, F32_ERROR, Rig, sliceRows, type Tolerance } from "./case.ts";

const UNROTATED_ERROR: Tolerance = { exact: ACTIVATION_ERROR.exact, fast: ACTIVATION_ERROR.exact };

export interface ProjectionShape {
  readonly phase: Phase;
  readonly rows: number;
  readonly inputs: number;
  /** The default is 1024. */
  readonly block?: HadamardBlock;
  /** Rows of each stacked part. */
  readonly outputs: readonly number[];
  readonly prologue?: Prologue["kind"];
  readonly epilogue?: "residual" | "gateUp";
  /** Weights that a device may multiply in int8 when it prefills. */
  readonly foldable?: boolean;
}

/** Rotation and matmul together, since the form between them is the back end's own. */
function projection(rig: Rig, shape: ProjectionShape): (begin: number, end: number) => Float32Array {
  const { phase, rows, inputs, epilogue } = shape;
  const parts = shape.outputs.map((outputs) => rig.ternary(outputs, inputs, shape.foldable));
  const matrix = rig.backend.loadMatrix(
    epilogue === "gateUp" ? { gate: parts[0], up: parts[1] } : { stacked: parts },
  );
  rig.own(matrix.buffer);
  const rotation = rig.rotation(inputs, shape.block);
  const norm = rig.norm(shape.prologue === "gatedHeadNorm" ? DELTA_HEAD : inputs);
  const gateWidth = inputs + 2 * DELTA_HEAD;
  const x = rig.random.normals(rows * inputs, 0, 3);
  if (rows > 2) x.fill(0, inputs, 2 * inputs);
  const gates = rig.random.normals(rows * gateWidth);
  const residuals = rig.random.normals(rows * matrix.outputs);

  return (begin, end) =>
    rig.evaluate({ rows: end - begin, rowCount: rig.backend.bucket(end - begin, phase) }, (g, input) => {
      const kind = shape.prologue ?? "none";
      const prologue: Prologue =
        kind === "gatedHeadNorm"
          ? { kind, norm, gate: input(sliceRows(gates, gateWidth, begin, end)) }
          : { kind, norm };
      const residual =
        epilogue === "residual" ? input(sliceRows(residuals, matrix.outputs, begin, end)) : undefined;
      return g.matmul(
        g.rotate(input(sliceRows(x, inputs, begin, end)), rotation, phase, prologue),
        matrix,
        residual,
      );
    });
}

function blockName(block: HadamardBlock | undefined): string {
  return block === undefined ? "" : block === 1 ? "unrotated" : `blocks of ${block}`;
}

function describe(shape: ProjectionShape): string {
  const { phase, rows, inputs, block, outputs, prologue, epilogue, foldable } = shape;
  return [
    `${phase} matmul`,
    `${rows} x ${inputs} -> ${outputs.join("+")}`,
    blockName(block),
    prologue,
    epilogue,
    foldable && "foldable",
  ]
    .filter(Boolean)
    .join(", ");
}

function isLarge({ rows, inputs, outputs }: ProjectionShape): boolean {
  return inputs > 2048 || rows * outputs[0] > 4000;
}

export function projectionCase(shape: ProjectionShape): Case {
  return {
    name: describe(shape),
    block: shape.block,
    large: isLarge(shape),
    tolerance: shape.block === 1 ? UNROTATED_ERROR : ACTIVATION_ERROR,
    run: (rig) => [projection(rig, shape)(0, shape.rows)],
  };
}

function widthIdentity(shape: ProjectionShape, widths: readonly number[], large: boolean): Case {
  return {
    name: `${describe(shape)}: a row is the same at widths ${widths.join(", ")}`,
    block: shape.block,
    large,
    pairs: (rig) => {
      const project = projection(rig, shape);
      const all = project(0, shape.rows);
      const outputs = all.length / shape.rows;
      return widths.map((width) => [
        project(shape.rows - width, shape.rows),
        sliceRows(all, outputs, shape.rows - width, shape.rows),
      ]);
    },
  };
}

/** As the delta net uses it: beside a matmul of the same input, with which it may be fused. */
function normProjection(
  rig: Rig,
  phase: Phase,
  rows: number,
  inputs: number,
  outputs: number,
  block?: HadamardBlock,
) {
  const norm = rig.norm(inputs);
  const weights = rig.buffer(rig.random.normals(outputs * inputs, 0, inputs ** -0.5));
  const rotation = rig.rotation(inputs, block);
  const matrix = rig.backend.loadMatrix({ stacked: [rig.ternary(16, inputs)] });
  rig.own(matrix.buffer);
  const x = rig.random.normals(rows * inputs, 0, 3);
  return (begin: number, end: number, beside: boolean): Float32Array =>
    rig.evaluate({ rows: end - begin, rowCount: rig.backend.bucket(end - begin, phase) }, (g, input) => {
      const h = input(sliceRows(x, inputs, begin, end));
      if (beside) g.matmul(g.rotate(h, rotation, phase, { kind: "norm", norm }), matrix);
      return g.normProject(h, norm, weights);
    });
}

const PHASES = ["decode", "prefill"] as const;

/** Every other block, with a width of several blocks. Where it can, that ends inside a GPU's tile. */
const OTHER_BASES: readonly (readonly [HadamardBlock, number])[] = [
  [1, 2432],
  [512, 2560],
  [2048, 6144],
  [4096, 8192],
];

const ANY_WEIGHTS: readonly ProjectionShape[] = [
  { phase: "decode", rows: 1, inputs: 1024, outputs: [64] },
  { phase: "decode", rows: 1, inputs: 2048, outputs: [50, 27], prologue: "norm" },
  { phase: "decode", rows: 3, inputs: 1024, outputs: [72, 72], prologue: "norm", epilogue: "gateUp" },
  { phase: "decode", rows: 8, inputs: 2048, outputs: [96], prologue: "gatedHeadNorm", epilogue: "residual" },
  { phase: "decode", rows: 17, inputs: 1024, outputs: [100], epilogue: "residual" },
  { phase: "decode", rows: 64, inputs: 1024, outputs: [40, 40], epilogue: "gateUp" },
  { phase: "decode", rows: 200, inputs: 1024, outputs: [70], prologue: "norm", epilogue: "residual" },
  { phase: "decode", rows: 2, inputs: 1024, outputs: [20000, 13000] },
  { phase: "decode", rows: 1, inputs: 5120, outputs: [3500, 3500], prologue: "norm", epilogue: "gateUp" },
  { phase: "decode", rows: 5, inputs: 6144, outputs: [160], prologue: "gatedHeadNorm", epilogue: "residual" },
  { phase: "decode", rows: 9, inputs: 17408, outputs: [112], epilogue: "residual" },
  { phase: "prefill", rows: 1, inputs: 1024, outputs: [50, 27], prologue: "norm" },
  { phase: "prefill", rows: 37, inputs: 2048, outputs: [40, 40], prologue: "norm", epilogue: "gateUp" },
  {
    phase: "prefill",
    rows: 150,
    inputs: 1024,
    outputs: [400],
    prologue: "gatedHeadNorm",
    epilogue: "residual",
  },
  { phase: "prefill", rows: 20, inputs: 5120, outputs: [96, 96], prologue: "norm", epilogue: "gateUp" },
  {
    phase: "prefill",
    rows: 20,
    inputs: 6144,
    outputs: [96],
    prologue: "gatedHeadNorm",
    epilogue: "residual",
  },
  { phase: "prefill", rows: 20, inputs: 17408, outputs: [80], epilogue: "residual" },
  { phase: "decode", rows: 1, inputs: 1536, block: 512, outputs: [21], prologue: "norm" },
  {
    phase: "decode",
    rows: 2,
    inputs: 384,
    block: 1,
    outputs: [12, 12],
    prologue: "norm",
    epilogue: "gateUp",
  },
  ...OTHER_BASES.flatMap(([block, inputs]) =>
    PHASES.flatMap((phase): ProjectionShape[] => [
      { phase, rows: 1, inputs, block, outputs: [37], epilogue: "residual" },
      { phase, rows: 3, inputs, block, outputs: [24, 24], prologue: "norm", epilogue: "gateUp" },
      { phase, rows: 9, inputs, block, outputs: [33], prologue: "gatedHeadNorm" },
    ]),
  ),
];

const PROJECTIONS: readonly ProjectionShape[] = [
  ...ANY_WEIGHTS,
  ...ANY_WEIGHTS.filter(({ phase }) => phase === "prefill").map((shape) => ({ ...shape, foldable: true })),
];

const NORM_PROJECTIONS: readonly [Phase, number, number, number, HadamardBlock?][] = [
  ["decode", 1, 1024, 10],
  ["decode", 7, 5120, 96],
  ["prefill", 70, 2048, 50],
  ["decode", 3, 2560, 64, 512],
  ["prefill", 5, 2560, 64, 512],
];

/** Widths at which some device changes kernel. */
const LAYOUT_SWEEPS: readonly (readonly [ProjectionShape, readonly number[]])[] = [
  [
    { phase: "decode", rows: 64, inputs: 5120, outputs: [80], prologue: "norm" },
    [1, 2, 3, 4, 8, 9, 16, 17, 33, 64],
  ],
  [{ phase: "prefill", rows: 300, inputs: 2048, outputs: [136, 136], epilogue: "gateUp" }, [7, 65, 300]],
];

/** For a back end that holds trits: each matmul must have the bits of `twoBit`, the same device without. */
export function layoutCases(twoBit: () => Backend): Case[] {
  const sweeps = [...PROJECTIONS.map((shape) => [shape, [shape.rows]] as const), ...LAYOUT_SWEEPS];
  return sweeps.map(([shape, widths]) => {
    const name = `${describe(shape)}: trits give the bits of 2-bit codes`;
    return {
      name,
      large: isLarge(shape),
      pairs: (rig) => {
        using twin = new Rig(twoBit(), name, false);
        const [trits, codes] = [projection(rig, shape), projection(twin, shape)];
        return widths.map((width) => [trits(0, width), codes(0, width)]);
      },
    };
  });
}

function embedCase(width: number, block?: HadamardBlock): Case {
  return {
    name: ["embed", blockName(block)].filter(Boolean).join(", "),
    block,
    large: width > 2560,
    tolerance: F32_ERROR,
    run: (rig) => {
      const { codes, scales } = rig.ternary(40, width);
      const table = { codes: rig.buffer(codes), scales: rig.buffer(scales), width };
      const rotation = rig.rotation(width, block);
      const tokens = [39, 0, 17];
      const step = rig.step("decode", [{ tokens, slot: 0, start: 0, replay: 0, commit: 3, bank: 0 }]);
      return [rig.evaluate({ rows: tokens.length }, (g) => g.embed(step, table, rotation))];
    },
  };
}

/** A back end may rotate in the launch of a `normProject` that reads the same rows. */
function besideNormProjection(block: HadamardBlock, inputs: number): Case {
  return {
    name: `decode matmul, ${blockName(block)}: the same bits beside a norm and dense matmul`,
    block,
    large: true,
    pairs: (rig) => {
      const matrix = rig.backend.loadMatrix({ stacked: [rig.ternary(16, inputs)] });
      rig.own(matrix.buffer);
      const [norm, rotation] = [rig.norm(inputs), rig.rotation(inputs, block)];
      const weights = rig.buffer(rig.random.normals(2 * inputs));
      return [1, 5].map((rows) => {
        const x = rig.random.normals(rows * inputs);
        const [beside, alone] = [true, false].map((shared) =>
          rig.evaluate({ rows, rowCount: rig.backend.bucket(rows, "decode") }, (g, input) => {
            const h = input(x);
            const out = g.matmul(g.rotate(h, rotation, "decode", { kind: "norm", norm }), matrix);
            if (shared) g.normProject(h, norm, weights);
            return out;
          }),
        );
        return [beside, alone];
      });
    },
  };
}

export const LINEAR_CASES: readonly Case[] = [
  embedCase(2048),
  ...OTHER_BASES.map(([block, width]) => embedCase(width, block)),
  ...PROJECTIONS.map(projectionCase),
  widthIdentity(
    { phase: "decode", rows: 9, inputs: 2048, outputs: [32, 32], epilogue: "gateUp" },
    [1, 2, 8],
    false,
  ),
  widthIdentity(
    { phase: "decode", rows: 64, inputs: 5120, outputs: [80], prologue: "norm", epilogue: "residual" },
    [1, 2, 3, 4, 5, 8, 9, 16, 17, 33],
    true,
  ),
  widthIdentity(
    { phase: "decode", rows: 256, inputs: 2048, outputs: [44, 44], prologue: "norm", epilogue: "gateUp" },
    [1, 40, 65, 130],
    true,
  ),
  widthIdentity(
    { phase: "prefill", rows: 200, inputs: 2048, outputs: [80], prologue: "norm" },
    [1, 7, 65],
    true,
  ),
  widthIdentity(
    { phase: "prefill", rows: 200, inputs: 2048, outputs: [80], prologue: "norm", foldable: true },
    [1, 7, 65],
    true,
  ),
  ...OTHER_BASES.flatMap(([block, inputs]) => [
    widthIdentity(
      { phase: "decode", rows: 17, inputs, block, outputs: [21], prologue: "norm" },
      [1, 2, 5],
      true,
    ),
    widthIdentity({ phase: "prefill", rows: 66, inputs, block, outputs: [21], prologue: "norm" }, [1], true),
    besideNormProjection(block, inputs),
  ]),
  ...NORM_PROJECTIONS.map(
    ([phase, rows, inputs, outputs, block]): Case => ({
      name: `${phase} norm and dense matmul, ${rows} x ${inputs} -> ${outputs}`,
      block,
      large: rows > 1,
      tolerance: F32_ERROR,
      run: (rig) => {
        const project = normProjection(rig, phase, rows, inputs, outputs, block);
        return [project(0, rows, false), project(0, rows, true)];
      },
    }),
  ),
  {
    name: "norm and dense matmul: a row is the same at any width",
    pairs: (rig) => {
      const project = normProjection(rig, "decode", 11, 2048, 12);
      return [
        [concat([project(0, 1, true), project(1, 3, true), project(3, 11, true)]), project(0, 11, true)],
      ];
    },
  },
  {
    name: "norm and dense matmul: a row is the same in a wide batch",
    large: true,
    pairs: (rig) => {
      const project = normProjection(rig, "decode", 250, 2048, 14);
      return [
        [concat([project(0, 1, true), project(1, 20, true), project(20, 250, true)]), project(0, 250, true)],
      ];
    },
  },
];
