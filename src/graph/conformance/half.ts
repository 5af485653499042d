import type { HalfSource } from "../../weights/types.ts";
import type { HalfMatrix, Phase } from "../tensor.ts";
import { bf16, type Case, concat, type Rig, segmentOf, sliceRows, type Tolerance } from "./case.ts";

/** `fast` may round both operands to int16, which at these widths is about as fine as F16. */
const HALF_ERROR: Tolerance = { exact: 1e-3, fast: 2e-3 };
/** Past the range of F16, as trained models' activations can be. */
const HUGE = 1e5;

interface Form {
  readonly inputs: number;
  /** Of each part. */
  readonly outputs: readonly number[];
  readonly isBf16: boolean;
  readonly gateUp?: boolean;
  readonly residual?: boolean;
  readonly normed?: boolean;
}

/** Rows differ in size, and the first is zero, as an unused token's may be. */
function source(rig: Rig, outputs: number, { inputs, isBf16 }: Form): HalfSource {
  const values = rig.random
    .normals(outputs * inputs, 0, inputs ** -0.5)
    .map((value, i) => (i < inputs ? 0 : value * 0.7 ** (Math.floor(i / inputs) % 4)));
  const halves = isBf16 ? bf16(values) : new Uint16Array(new Float16Array(values).buffer);
  const readRows: HalfSource["readRows"] = (first, count, into) =>
    into.set(halves.subarray(first * inputs, (first + count) * inputs));
  return { outputs, inputs, isBf16, readRows };
}

function matrixOf(rig: Rig, form: Form): HalfMatrix {
  const parts = form.outputs.map((outputs) => source(rig, outputs, form));
  const matrix = rig.backend.loadHalfMatrix(
    form.gateUp ? { gate: parts[0], up: parts[1] } : { stacked: parts },
  );
  rig.own(matrix.buffer);
  return matrix;
}

/** Gives the results for any run of `rows` seeded rows. */
function multiplier(
  rig: Rig,
  form: Form,
  phase: Phase,
  rows: number,
): (begin: number, end: number) => Float32Array {
  const matrix = matrixOf(rig, form);
  const norm = form.normed ? rig.norm(form.inputs) : undefined;
  const size = form.gateUp || form.normed ? 1 : HUGE;
  const x = rig.random.normals(rows * form.inputs, 0, form.normed ? HUGE : size);
  const residual = rig.random.normals(rows * matrix.outputs, 0, size);
  return (begin, end) =>
    rig.evaluate({ rows: end - begin, rowCount: rig.backend.bucket(end - begin, phase) }, (g, input) => {
      const added = form.residual ? input(sliceRows(residual, matrix.outputs, begin, end)) : undefined;
      return g.halfMatmul(input(sliceRows(x, form.inputs, begin, end)), matrix, phase, norm, added);
    });
}

function nameOf({ inputs, outputs, isBf16, ...options }: Form, phase: Phase): string {
  const traits = Object.keys(options).map((trait) => `, ${trait}`);
  return `${isBf16 ? "BF16" : "F16"} ${phase} matmul, ${inputs} -> ${outputs.join(" + ")}${traits.join("")}`;
}

function isLarge({ inputs, outputs }: Form, rows: number): boolean {
  return rows * inputs * outputs.reduce((a, b) => a + b) > 4e5;
}

function agreement(phase: Phase, rows: number, form: Form): Case {
  return {
    name: `${nameOf(form, phase)}, ${rows} rows`,
    large: isLarge(form, rows),
    tolerance: HALF_ERROR,
    run: (rig) => [multiplier(rig, form, phase, rows)(0, rows)],
  };
}

/** The rows go through in one forward, and again in forwards of these sizes. */
function invariance(phase: Phase, sizes: readonly number[], form: Form): Case {
  const rows = sizes.reduce((a, b) => a + b);
  return {
    name: `${nameOf(form, phase)}: a row is the same among ${sizes.join(", ")} or ${rows}`,
    large: isLarge(form, rows),
    pairs: (rig) => {
      const results = multiplier(rig, form, phase, rows);
      let end = 0;
      const pieces = sizes.map((size) => {
        end += size;
        return results(end - size, end);
      });
      return [[concat(pieces), results(0, rows)]];
    },
  };
}

function embedding(isBf16: boolean): Case {
  const tokens = [69, 0, 33, 17, 1];
  return {
    name: `${isBf16 ? "BF16" : "F16"} embedding`,
    tolerance: { exact: 1e-9, fast: 1e-4 },
    run: (rig) => {
      const matrix = matrixOf(rig, { inputs: 320, outputs: [70], isBf16 });
      const step = rig.step("decode", [segmentOf(tokens.length, { tokens })]);
      return [rig.evaluate({ rows: tokens.length }, (g) => g.halfEmbed(step, matrix))];
    },
  };
}

export const HALF_CASES: readonly Case[] = [
  embedding(true),
  embedding(false),
  agreement("decode", 1, { inputs: 576, outputs: [192, 64, 65], isBf16: true, normed: true }),
  agreement("decode", 3, { inputs: 64, outputs: [75, 75], isBf16: false, gateUp: true, normed: true }),
  agreement("decode", 13, { inputs: 192, outputs: [37], isBf16: true, residual: true }),
  agreement("prefill", 35, { inputs: 128, outputs: [21, 21], isBf16: true, gateUp: true }),
  agreement("prefill", 9, { inputs: 192, outputs: [71], isBf16: false, residual: true }),
  agreement("decode", 2, { inputs: 4672, outputs: [130, 130], isBf16: true, gateUp: true }),
  agreement("decode", 64, { inputs: 1536, outputs: [100], isBf16: true, residual: true }),
  agreement("prefill", 200, { inputs: 576, outputs: [140, 140], isBf16: true, gateUp: true, normed: true }),
  invariance("decode", [1, 65, 134], { inputs: 192, outputs: [40], isBf16: true, residual: true }),
  invariance("decode", [1, 2, 3, 11], { inputs: 576, outputs: [40], isBf16: true, normed: true }),
  invariance("decode", [1, 2, 3, 5, 8, 15, 30], {
    inputs: 4672,
    outputs: [70, 70],
    isBf16: true,
    gateUp: true,
  }),
  invariance("prefill", [1, 64, 135], { inputs: 576, outputs: [150], isBf16: false, residual: true }),
];
