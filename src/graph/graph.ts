import type { BlockConv, ChainOp, WindowCache } from "./draft-ops.ts";
import {
  type AttentionWeights,
  DELTA_HEAD,
  type DeltaNetWeights,
  type KvCache,
  type Norm,
  type Op,
  type Prologue,
  type RecurrentState,
  type Rotation,
  type Rows,
} from "./ops.ts";
import { SAMPLED, type SampleOp } from "./sampling.ts";
import type { Step } from "./step.ts";
import type {
  DenseMatrix,
  DeviceBuffer,
  EmbeddingTable,
  HalfMatrix,
  Matrix,
  Phase,
  Region,
  Rotated,
  Tensor,
} from "./tensor.ts";
import type { LayerNorm, Linear } from "./vision-ops.ts";

/** A CUDA grid is at most this tall, and the largest image has one patch more. */
const MOST_COPIED_ROWS = 65535;

export function tensor(rows: number, width: number): Tensor {
  return { format: "words", rows, width };
}

/** The rows of a tensor, as one side of a copy. */
export function rowsOf(x: Tensor): Rows {
  return { place: x, stride: x.width, column: 0 };
}

/** Records ops in the order they are to run. ops.ts says what each computes. */
export class Graph {
  readonly ops: Op[] = [];
  /** Tensors that the host writes before a run. */
  readonly inputs: Tensor[] = [];
  /** Tensors that the host reads after a run. The memory of all others is reused during it. */
  readonly outputs: Tensor[] = [];

  input(rows: number, width: number): Tensor {
    const x = tensor(rows, width);
    this.inputs.push(x);
    return x;
  }

  output(x: Tensor): Tensor {
    this.outputs.push(x);
    return x;
  }

  embed(step: Step, table: EmbeddingTable, rotation: Rotation): Tensor {
    const out = tensor(step.rowCount, table.width);
    return this.record({ kind: "embed", tokens: step.tokens, table, rotation, out });
  }

  rotate(x: Tensor, rotation: Rotation, phase: Phase, prologue: Prologue = { kind: "none" }): Rotated {
    const out: Rotated = { format: "rotated", rows: x.rows, width: x.width, phase, block: rotation.block };
    return this.record({ kind: "rotate", x, prologue, rotation, out });
  }

  matmul(x: Rotated, matrix: Matrix, residual?: Tensor): Tensor {
    const out = tensor(x.rows, matrix.gateUp ? matrix.outputs / 2 : matrix.outputs);
    return this.record({ kind: "matmul", x, matrix, residual, out });
  }

  halfEmbed(step: Step, matrix: HalfMatrix): Tensor {
    return this.record({
      kind: "halfEmbed",
      tokens: step.tokens,
      matrix,
      out: tensor(step.rowCount, matrix.inputs),
    });
  }

  halfMatmul(x: Tensor, matrix: HalfMatrix, phase: Phase, norm?: Norm, residual?: Tensor): Tensor {
    const out = tensor(x.rows, matrix.gateUp ? matrix.outputs / 2 : matrix.outputs);
    return this.record({ kind: "halfMatmul", x, norm, matrix, phase, residual, out });
  }

  normProject(x: Tensor, norm: Norm, weights: DeviceBuffer): Tensor {
    const out = tensor(x.rows, weights.bytes / (4 * x.width));
    return this.record({ kind: "normProject", x, norm, weights, out });
  }

  deltaNet(step: Step, qkv: Tensor, gates: Tensor, weights: DeltaNetWeights, state: RecurrentState): Tensor {
    const out = tensor(qkv.rows, weights.valueHeads * DELTA_HEAD);
    return this.record({ kind: "deltaNet", step, qkv, gates, weights, state, out });
  }

  attention(
    step: Step,
    qkv: Tensor,
    weights: AttentionWeights,
    cache: KvCache,
    { causal = true } = {},
  ): Tensor {
    const out = tensor(qkv.rows, weights.heads * weights.headDim);
    return this.record({ kind: "attention", step, qkv, weights, cache, causal, out });
  }

  topK(x: Tensor, k: number): Tensor {
    return this.record({ kind: "topK", x, k, out: tensor(x.rows, 2 * k) });
  }

  copyRows(from: Rows, to: Rows, count: number, width: number): void {
    const most = from.indices || to.indices ? count : MOST_COPIED_ROWS;
    const after = (rows: Rows, first: number): Rows => ({
      ...rows,
      column: rows.column + first * rows.stride,
    });
    for (let first = 0; first < count; first += most) {
      const part = Math.min(most, count - first);
      this.ops.push({ kind: "copyRows", from: after(from, first), to: after(to, first), count: part, width });
    }
  }

  /** `count` rows of x, by index, in a tensor of `rowCount` rows. */
  gather(x: Tensor, indices: Region, count: number, rowCount = count): Tensor {
    const out = tensor(rowCount, x.width);
    this.copyRows({ ...rowsOf(x), indices }, rowsOf(out), count, x.width);
    return out;
  }

  concat(parts: readonly Tensor[]): Tensor {
    return this.sideBySide(parts.map(rowsOf), parts[0].rows);
  }

  /** The whole of each part's first `rows` rows. */
  sideBySide(parts: readonly Rows[], rows: number): Tensor {
    const out = tensor(
      rows,
      parts.reduce((sum, { stride }) => sum + stride, 0),
    );
    let column = 0;
    for (const part of parts) {
      this.copyRows(part, { ...rowsOf(out), column }, rows, part.stride);
      column += part.stride;
    }
    return out;
  }

  sample(logits: Tensor, inputs: Omit<SampleOp, "kind" | "logits" | "out">): Tensor {
    return this.record({ kind: "sample", logits, ...inputs, out: tensor(logits.rows, SAMPLED.width) });
  }

  norm(x: Tensor, norm: Norm): Tensor {
    return this.record({ kind: "norm", x, norm, out: tensor(x.rows, x.width) });
  }

  denseMatmul(x: Tensor, matrix: DenseMatrix, residual?: Tensor): Tensor {
    const out = tensor(x.rows, matrix.gateUp ? matrix.outputs / 2 : matrix.outputs);
    return this.record({ kind: "denseMatmul", x, matrix, residual, out });
  }

  blockConv(x: Tensor, conv: BlockConv, side: 0 | 1, residual?: Tensor): Tensor {
    return this.record({ kind: "blockConv", x, ...conv, side, residual, out: tensor(x.rows, x.width) });
  }

  windowAttention(step: Step, qkv: Tensor, weights: AttentionWeights, cache: WindowCache): Tensor {
    const out = tensor(qkv.rows, weights.heads * weights.headDim);
    return this.record({ kind: "windowAttention", step, qkv, weights, cache, out });
  }

  chain(inputs: Omit<ChainOp, "kind" | "out">): Tensor {
    const out = tensor(inputs.chains * inputs.depth, 1 + inputs.candidates.width / 2);
    return this.record({ kind: "chain", ...inputs, out });
  }

  accept(chosen: Tensor, tokens: Region, drafts: number): Tensor {
    return this.record({ kind: "accept", chosen, tokens, drafts, out: tensor(1, 1) });
  }

  /** Each `joined` rows of x become one. */
  layerNorm(x: Tensor, norm: LayerNorm, joined = 1): Tensor {
    return this.record({ kind: "layerNorm", x, norm, out: tensor(x.rows / joined, x.width * joined) });
  }

  linear(x: Tensor, layer: Linear, residual?: Tensor): Tensor {
    return this.record({ kind: "linear", x, layer, residual, out: tensor(x.rows, layer.biases.bytes / 4) });
  }

  patchAttention(qkv: Tensor, cosSin: Tensor, firstQuery = 0, queries = qkv.rows): Tensor {
    return this.record({
      kind: "patchAttention",
      qkv,
      cosSin,
      firstQuery,
      out: tensor(queries, qkv.width / 3),
    });
  }

  private record<O extends Extract<Op, { out: unknown }>>(op: O): O["out"] {
    this.ops.push(op);
    return op.out;
  }
}
