import { GROUP } from "../../checkpoint/types.ts";
import { tensor } from "../../graph/graph.ts";
import {
  ATTENTION_HEAD,
  type AttentionOp,
  DELTA_HEAD,
  HADAMARD_BLOCK,
  type NormProjectOp,
  type Op,
  type ProductOp,
  type RotateOp,
  type TopKOp,
} from "../../graph/ops.ts";
import type { Phase, Rotated } from "../../graph/tensor.ts";
import {
  bindAttention,
  bindDeltaNet,
  bindEmbed,
  bindNormProject,
  bindPickRows,
  bindProduct,
  bindRotate,
  bindTopK,
} from "../arguments.ts";
import { bind, ceilDiv, type Launch, type Lowered, launch, roundUp, type Shape } from "../launch.ts";
import type { Lowering } from "../lowering.ts";
import { METAL_PARAMS, SIZES } from "./layout.ts";

const { LANES, MAX_SCALAR_ROWS, PREFILL_SIDE, STRIP_ROWS, TILE } = SIZES;
const SIMDS = 8;
const PREFILL_ROWS = 512;
/** The same at every width, because it decides the order of a row's sums. */
const ATTENTION_SPLITS = LANES;
const COLUMNS_A_SLICE = 2048;

function shape(grid: Shape["grid"], simds = SIMDS): Shape {
  return { grid, threads: simds * LANES };
}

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

function normProject(op: NormProjectOp): Launch {
  const { rows, width } = op.out;
  if (rows <= MAX_SCALAR_ROWS) return launch("norm_project", bindNormProject(op), shape([width, rows]));
  const grid = [ceilDiv(width, SIZES.PROJECT_SIDE), ceilDiv(rows, SIZES.PROJECT_SIDE)] as const;
  return launch("norm_project_tiled", bindNormProject(op), shape(grid));
}

function attention(op: AttentionOp): Launch[] {
  const { rows } = op.mixed;
  const { heads, kvHeads } = op.weights;
  const decoding = op.step.phase === "decode";
  const bound = bindAttention(op, {
    queries: tensor(rows, (heads * ATTENTION_HEAD) / 2),
    partials: decoding ? tensor(rows, heads * ATTENTION_SPLITS * SIZES.PARTIAL_WIDTH) : undefined,
    splits: ATTENTION_SPLITS,
  });
  const prepare = launch("attention_prepare", bound, shape([heads + kvHeads, rows], 1));
  if (!decoding) {
    const grid = [heads, ceilDiv(rows, SIZES.PREFILL_QUERIES), op.step.segmentCount] as const;
    return [prepare, launch("attention_prefill", bound, shape(grid, 4))];
  }
  const headTiles = kvHeads * ceilDiv(heads / kvHeads, TILE);
  return [
    prepare,
    launch("attention_split", bound, shape([rows, headTiles, ATTENTION_SPLITS], 4)),
    launch("attention_merge", bound, shape([heads, rows], ATTENTION_HEAD / 4 / LANES)),
  ];
}

function topK(op: TopKOp): Launch[] {
  const { rows, width } = op.x;
  const slices = Math.min(ceilDiv(width, COLUMNS_A_SLICE), LANES);
  const bound = bindTopK(op, { partials: tensor(rows, 2 * slices * op.k), slices });
  return [
    launch("top_k_slices", bound, shape([slices, rows])),
    launch("top_k_merge", bound, shape([rows], 1)),
  ];
}

function launchesOf(op: Op): Launch[] {
  const { rows, width } = op.out;
  switch (op.kind) {
    case "embed":
      return [launch("embed", bindEmbed(op), shape([width / HADAMARD_BLOCK, rows]))];
    case "rotate":
      return [launch(`rotate_${op.out.phase}`, bindRotate(op), shape([width / HADAMARD_BLOCK, rows]))];
    case "product":
      return [product(op)];
    case "normProject":
      return [normProject(op)];
    case "deltaNet": {
      const grid = [DELTA_HEAD / SIZES.DELTA_ROWS, op.weights.valueHeads, op.step.segmentCount] as const;
      return [launch("delta_net", bindDeltaNet(op), shape(grid))];
    }
    case "attention":
      return attention(op);
    case "pickRows":
      return [launch("pick_rows", bindPickRows(op), shape([ceilDiv(width, SIMDS * LANES), rows]))];
    case "topK":
      return topK(op);
  }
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
    return [{ op, launches: launchesOf(op) }];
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
