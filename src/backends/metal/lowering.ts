import type { DenseMatmulOp } from "../../graph/draft-ops.ts";
import { K_TILE, type MatmulOp, type NormProjectOp, type Op, type RotateOp } from "../../graph/ops.ts";
import type { Phase, Rotated } from "../../graph/tensor.ts";
import { GROUP } from "../../weights/types.ts";
import { bindDenseMatmul, bindMatmul, bindRotate, rotationArguments } from "../arguments.ts";
import { bind, ceilDiv, extended, type Launch, type Lowered, launch, roundUp } from "../launch.ts";
import type { Lowering, LoweringOptions } from "../lowering.ts";
import { attention, mergeCanRotate } from "./attention.ts";
import { deltaNet } from "./delta-net.ts";
import { launchesOf, SIMDS, shape } from "./launches.ts";
import { METAL_PARAMS, SIZES } from "./layout.ts";
import { withOption } from "./options.ts";
import { type Choice, defaultChoice, denseTilingOf, roundingOf, tilingOf } from "./variants.ts";

const { MAX_SCALAR_ROWS, PREFILL_SIDE, STRIP_ROWS, TILE } = SIZES;
const PREFILL_ROWS = 512;

function bucket(rows: number, phase: Phase): number {
  if (phase === "prefill") return roundUp(rows, PREFILL_SIDE);
  return rows <= MAX_SCALAR_ROWS ? rows : roundUp(rows, TILE);
}

/** A matmul reads whole tiles of rows, whatever is in those past the end. */
function rotatedBytes(x: Rotated, choice: Choice): number {
  const width = roundUp(x.width, K_TILE);
  const { rows, layout } = tilingOf(choice, x);
  const integers = x.phase === "decode" || layout === SIZES.LAYOUT_BYTES;
  return roundUp(x.rows, rows) * (2 * width + (integers ? (8 * width) / GROUP : 0));
}

/** When decoding, tiles of rows come first in the grid, so that those which read the same weights run together. */
function matmul(op: MatmulOp, choice: Choice): Launch {
  const { kernel, rows, outputs, simds } = tilingOf(choice, op.x);
  const [down, across] = [ceilDiv(op.x.rows, rows), ceilDiv(op.matrix.outputs, outputs)];
  const grid = op.x.phase === "decode" ? ([down, across] as const) : ([across, down] as const);
  return launch(kernel, extended(bindMatmul(op), simds), shape(grid, simds));
}

function denseMatmul(op: DenseMatmulOp, choice: Choice): Launch {
  const { kernel, rows, outputs, simds } = denseTilingOf(choice, op.x.rows, op.matrix);
  const grid = [ceilDiv(op.x.rows, rows), ceilDiv(op.matrix.outputs, outputs)] as const;
  return launch(kernel, bindDenseMatmul(op), shape(grid, simds));
}

function rotate(op: RotateOp, choice: Choice): Launch {
  const { rows, width, phase } = op.out;
  const { layout, narrow } = roundingOf(choice, op.out);
  const bound = extended(bindRotate(op), layout, narrow);
  return launch(`rotate_${phase}`, bound, shape([ceilDiv(width, K_TILE), rows]));
}

/** A decode rotation leaves most of the GPU idle, so a projection of the same normed rows runs beside it. */
function canShareLaunch({ x, prologue, out }: RotateOp, other: Op): other is NormProjectOp {
  return (
    out.phase === "decode" &&
    prologue.kind === "norm" &&
    other.kind === "normProject" &&
    other.x === x &&
    other.norm === prologue.norm
  );
}

function rotateAndProject({ x, rotation, out }: RotateOp, projection: NormProjectOp, choice: Choice): Launch {
  const { rows, width } = x;
  const outputs = projection.out.width;
  const bound = bind(METAL_PARAMS.RotateProject, {
    ...projection.norm,
    ...rotationArguments(rotation),
    x,
    weights: projection.weights,
    rotated: out,
    projected: projection.out,
    rows,
    width,
    outputs,
    ...roundingOf(choice, out),
  });
  const [kernel, side] =
    rows <= MAX_SCALAR_ROWS ? ["rotate_norm_project", 1] : ["rotate_norm_project_tiled", SIZES.PROJECT_SIDE];
  const groups = rows * ceilDiv(width, K_TILE) + ceilDiv(outputs, side) * ceilDiv(rows, side);
  return launch(kernel, bound, shape([groups]));
}

function lower(ops: readonly Op[], choice: Choice): Lowered[] {
  const fused = new Set<Op>();
  return ops.flatMap((op, index): Lowered[] => {
    if (fused.has(op)) return [];
    switch (op.kind) {
      case "rotate": {
        const projection = ops.slice(index + 1).find((other) => canShareLaunch(op, other));
        if (!projection) return [{ op, launches: [rotate(op, choice)] }];
        fused.add(projection);
        return [
          { op: projection, launches: [rotateAndProject(op, projection, choice)] },
          { op, launches: [] },
        ];
      }
      case "matmul":
        return [{ op, launches: [matmul(op, choice)] }];
      case "denseMatmul":
        return [{ op, launches: [denseMatmul(op, choice)] }];
      case "deltaNet":
        return [{ op, launches: deltaNet(op, choice) }];
      case "attention":
      case "windowAttention": {
        const next = ops.at(index + 1);
        const rotation = mergeCanRotate(op, next) ? next : undefined;
        const lowered = { op, launches: attention(op, choice, rotation) };
        if (!rotation) return [lowered];
        fused.add(rotation);
        return [lowered, { op: rotation, launches: [] }];
      }
      default:
        return [{ op, launches: launchesOf(op) }];
    }
  });
}

/** The precision is part of `choice`, which is asked whenever a program is recorded. */
export function metalLowering(
  choice = (): Choice => defaultChoice(false),
  { weights }: LoweringOptions = { weights: "2bit" },
): Lowering {
  return {
    rowTile: STRIP_ROWS,
    inputTile: K_TILE,
    prefillRows: PREFILL_ROWS,
    // Whatever the choice, which is made later and may change.
    settling: { chunk: SIZES.DELTA_CHUNK },
    bucket,
    rotatedBytes: (x) => rotatedBytes(x, choice()),
    repackShape: (rows, inputs) => shape([inputs / K_TILE, rows / SIMDS]),
    repackHalves: (bound, rows) => launch("half_repack", bound, shape([rows / SIZES.TILE], SIZES.TILE)),
    probeShape: (kibibytes) => shape([ceilDiv(kibibytes, SIZES.PROBE_KIBIBYTES)]),
    lower: (ops) =>
      lower(ops, choice()).map(({ op, launches }) => ({
        op,
        launches: weights === "trits" ? withOption("trits", launches) : launches,
      })),
  };
}
