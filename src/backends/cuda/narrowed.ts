// The BF16 copies of tensors that affine matmuls read (cuda/matmul/narrowed.cuh), and the ops that leave them.

import type { BlockConvOp, DenseMatmulOp, NormOp } from "../../graph/draft-ops.ts";
import { tensor } from "../../graph/graph.ts";
import type { Op } from "../../graph/ops.ts";
import type { Tensor } from "../../graph/tensor.ts";
import { bindBlockConv, bindNorm } from "../arguments.ts";
import { type Bound, ceilDiv, extended, type Launch, launch, roundUp, withBuffers } from "../launch.ts";

/** Each copy, by the tensor that it is of. */
export type Narrowed = ReadonlyMap<Tensor, Tensor>;

export function isAffine(op: Op): op is DenseMatmulOp {
  return op.kind === "denseMatmul" && op.matrix.bits < 16;
}

/** A copy has whole passes of 16 rows. */
export function narrowedTensor({ rows, width }: Tensor): Tensor {
  return tensor(roundUp(rows, 16), width / 2);
}

/** The copies that the kernel which makes a tensor can leave, so that none need a launch. */
export function narrowedOutputs(ops: readonly Op[]): Narrowed {
  const inputs = new Set(ops.filter(isAffine).map(({ x }) => x));
  const outputs = ops.flatMap((op) =>
    op.kind === "norm" || op.kind === "blockConv" || isAffine(op) ? [op.out] : [],
  );
  return new Map(outputs.filter((out) => inputs.has(out)).map((out) => [out, narrowedTensor(out)]));
}

function narrowing(bound: Bound, copy: Tensor | undefined): Bound {
  return extended(withBuffers(bound, copy), Number(copy !== undefined));
}

export function norm(op: NormOp, narrowed: Narrowed): Launch {
  return launch("norm", narrowing(bindNorm(op), narrowed.get(op.out)), { grid: [op.x.rows], threads: 512 });
}

export function blockConv(op: BlockConvOp, narrowed: Narrowed): Launch {
  return launch("block_conv", narrowing(bindBlockConv(op), narrowed.get(op.out)), {
    grid: [ceilDiv(op.x.width, 1024), op.x.rows],
    threads: 256,
  });
}
