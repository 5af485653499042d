import { GROUP } from "../../checkpoint/types.ts";
import {
  HADAMARD_BLOCK,
  type NormProjectOp,
  type Op,
  type ProductOp,
  type RotateOp,
} from "../../graph/ops.ts";
import type { Phase, Rotated } from "../../graph/tensor.ts";
import { bindProduct, bindRotate } from "../arguments.ts";
import { bind, ceilDiv, type Launch, type Lowered, launch, roundUp } from "../launch.ts";
import type { Lowering } from "../lowering.ts";
import { launchesOf, SIMDS, shape } from "./launches.ts";
import { METAL_PARAMS, SIZES } from "./layout.ts";

const { MAX_SCALAR_ROWS, PREFILL_SIDE, STRIP_ROWS, TILE } = SIZES;
const PREFILL_ROWS = 512;

function bucket(rows: number, phase: Phase): number {
  if (phase === "prefill") return roundUp(rows, PREFILL_SIDE);
  return rows <= MAX_SCALAR_ROWS ? rows : roundUp(rows, TILE);
}

function rotatedBytes({ rows, width, phase }: Rotated): number {
  return bucket(rows, phase) * (2 * width + (phase === "decode" ? (8 * width) / GROUP : 0));
}

function product(op: ProductOp): Launch {
  const { rows, phase } = op.x;
  const { outputs } = op.matrix;
  const bound = bindProduct(op);
  if (phase === "prefill") {
    const grid = [ceilDiv(outputs, STRIP_ROWS), ceilDiv(rows, 2 * PREFILL_SIDE)] as const;
    return launch("product_prefill", bound, shape(grid, 4));
  }
  if (rows <= MAX_SCALAR_ROWS) {
    const groups = ceilDiv(outputs, 4 * SIZES.SCALAR_SIMDS);
    return launch(`product_rows_${rows}`, bound, shape([groups], SIZES.SCALAR_SIMDS));
  }
  const together = bucket(rows, phase) % (2 * TILE) === 0 ? 2 * TILE : TILE;
  const grid = [ceilDiv(outputs, SIZES.VERIFY_OUTPUTS), ceilDiv(rows, together)] as const;
  return launch(`product_tiles_${together}`, bound, shape(grid));
}

function rotate(op: RotateOp): Launch {
  const { rows, width, phase } = op.out;
  return launch(`rotate_${phase}`, bindRotate(op), shape([width / HADAMARD_BLOCK, rows]));
}

/** A narrow rotation leaves most of the GPU idle, so a projection of the same normed rows runs beside it. */
function canShareLaunch({ x, prologue, out }: RotateOp, other: Op): other is NormProjectOp {
  const narrow = out.phase === "decode" && x.rows <= MAX_SCALAR_ROWS;
  return (
    narrow &&
    prologue.kind === "norm" &&
    other.kind === "normProject" &&
    other.x === x &&
    other.norm === prologue.norm
  );
}

function rotateAndProject({ x, signs, out }: RotateOp, projection: NormProjectOp): Launch {
  const { rows, width } = x;
  const outputs = projection.out.width;
  const bound = bind(METAL_PARAMS.RotateProject, {
    ...projection.norm,
    x,
    signs,
    weights: projection.weights,
    rotated: out,
    projected: projection.out,
    rows,
    width,
    outputs,
  });
  return launch("rotate_norm_project", bound, shape([width / HADAMARD_BLOCK + outputs, rows]));
}

function lower(ops: readonly Op[]): Lowered[] {
  const fused = new Set<Op>();
  return ops.flatMap((op, index): Lowered[] => {
    if (fused.has(op)) return [];
    if (op.kind === "rotate") {
      const projection = ops.slice(index + 1).find((other) => canShareLaunch(op, other));
      if (projection) {
        fused.add(projection);
        return [{ op: projection, launches: [rotateAndProject(op, projection)] }];
      }
    }
    if (op.kind === "rotate") return [{ op, launches: [rotate(op)] }];
    return [{ op, launches: op.kind === "product" ? [product(op)] : launchesOf(op) }];
  });
}

/** Apple GPUs have no 8-bit dot product, so both precisions run the same kernels. */
export function metalLowering(): Lowering {
  return {
    rowTile: STRIP_ROWS,
    prefillRows: PREFILL_ROWS,
    bucket,
    rotatedBytes,
    repackShape: (rows, inputs) => shape([inputs / HADAMARD_BLOCK, rows / SIMDS]),
    probeShape: (kibibytes) => shape([ceilDiv(kibibytes, SIZES.PROBE_KIBIBYTES)]),
    lower,
  };
}
