// A model's matrices. The format of the weights picks the op, so an architecture never names one.

import type { Graph } from "../graph/graph.ts";
import type { Norm, Prologue, Rotation } from "../graph/ops.ts";
import type { Step } from "../graph/step.ts";
import type { EmbeddingTable, HalfMatrix, Matrix, Phase, Tensor } from "../graph/tensor.ts";

export type Linear =
  | { readonly format: "ternary"; readonly matrix: Matrix; readonly rotation: Rotation }
  | { readonly format: "half"; readonly matrix: HalfMatrix };

export type Embedding =
  | { readonly format: "ternary"; readonly table: EmbeddingTable; readonly rotation: Rotation }
  | { readonly format: "half"; readonly matrix: HalfMatrix };

export function normed(norm: Norm): { prologue: Prologue } {
  return { prologue: { kind: "norm", norm } };
}

/** residual + W prologue(x), or silu(W_gate u) * (W_up u) with u = prologue(x) for a fused gate/up matrix. */
export function linear(
  g: Graph,
  x: Tensor,
  w: Linear,
  phase: Phase,
  { prologue, residual }: { prologue?: Prologue; residual?: Tensor },
): Tensor {
  if (w.format === "ternary") return g.matmul(g.rotate(x, w.rotation, phase, prologue), w.matrix, residual);
  if (prologue?.kind === "gatedHeadNorm") throw new RangeError("Only a ternary matmul takes a gated norm.");
  return g.halfMatmul(x, w.matrix, phase, prologue?.kind === "norm" ? prologue.norm : undefined, residual);
}

export function embed(g: Graph, step: Step, w: Embedding): Tensor {
  return w.format === "ternary" ? g.embed(step, w.table, w.rotation) : g.halfEmbed(step, w.matrix);
}
