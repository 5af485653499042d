import {
  ATTENTION_HEAD,
  type AttentionWeights,
  DELTA_HEAD,
  type DeltaNetWeights,
  type KvCache,
  type Norm,
  type Op,
  type Prologue,
  type RecurrentState,
} from "./ops.ts";
import type { Step } from "./step.ts";
import type { DeviceBuffer, EmbeddingTable, Matrix, Phase, Region, Rotated, Tensor } from "./tensor.ts";

export function tensor(rows: number, width: number): Tensor {
  return { format: "words", rows, width };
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

  embed(step: Step, table: EmbeddingTable, signs: DeviceBuffer): Tensor {
    const out = tensor(step.rowCount, table.width);
    return this.record({ kind: "embed", tokens: step.tokens, table, signs, out });
  }

  rotate(x: Tensor, signs: DeviceBuffer, phase: Phase, prologue: Prologue = { kind: "none" }): Rotated {
    const out: Rotated = { format: "rotated", rows: x.rows, width: x.width, phase };
    return this.record({ kind: "rotate", x, prologue, signs, out });
  }

  product(x: Rotated, matrix: Matrix, residual?: Tensor): Tensor {
    const out = tensor(x.rows, matrix.paired ? matrix.outputs / 2 : matrix.outputs);
    return this.record({ kind: "product", x, matrix, residual, out });
  }

  normProject(x: Tensor, norm: Norm, weights: DeviceBuffer): Tensor {
    const out = tensor(x.rows, weights.bytes / (4 * x.width));
    return this.record({ kind: "normProject", x, norm, weights, out });
  }

  deltaNet(
    step: Step,
    mixed: Tensor,
    gates: Tensor,
    weights: DeltaNetWeights,
    state: RecurrentState,
  ): Tensor {
    const out = tensor(mixed.rows, weights.valueHeads * DELTA_HEAD);
    return this.record({ kind: "deltaNet", step, mixed, gates, weights, state, out });
  }

  attention(step: Step, mixed: Tensor, weights: AttentionWeights, cache: KvCache): Tensor {
    const out = tensor(mixed.rows, weights.heads * ATTENTION_HEAD);
    return this.record({ kind: "attention", step, mixed, weights, cache, out });
  }

  pickRows(x: Tensor, picks: Region, count: number): Tensor {
    return this.record({ kind: "pickRows", x, picks, out: tensor(count, x.width) });
  }

  topK(x: Tensor, k: number): Tensor {
    return this.record({ kind: "topK", x, k, out: tensor(x.rows, 2 * k) });
  }

  private record<O extends Op>(op: O): O["out"] {
    this.ops.push(op);
    return op.out;
  }
}
