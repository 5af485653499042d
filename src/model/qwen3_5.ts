import { type Graph, rowsOf } from "../graph/graph.ts";
import type { KvCache, Norm, Prologue, RecurrentState, Rows } from "../graph/ops.ts";
import type { Step } from "../graph/step.ts";
import type { Phase, Tensor } from "../graph/tensor.ts";
import type { AttentionMixer, DeltaNetMixer, LayerWeights, ModelWeights, Projection } from "./weights.ts";

/** What each layer remembers, by the layer's index. */
export interface ModelState {
  recurrent(layer: number): RecurrentState;
  cache(layer: number): KvCache;
}

/** residual + W H(signs * prologue(x)). */
function project(
  g: Graph,
  x: Tensor,
  w: Projection,
  phase: Phase,
  { prologue, residual }: { prologue?: Prologue; residual?: Tensor },
): Tensor {
  return g.matmul(g.rotate(x, w.rotation, phase, prologue), w.matrix, residual);
}

function normed(norm: Norm): { prologue: Prologue } {
  return { prologue: { kind: "norm", norm } };
}

/** h + deltaNet(norm(h)). The gates read the normed stream unrotated. */
function deltaNet(
  g: Graph,
  h: Tensor,
  norm: Norm,
  w: DeltaNetMixer,
  state: RecurrentState,
  step: Step,
): Tensor {
  const qkvz = project(g, h, w.inProj, step.phase, normed(norm));
  const o = g.deltaNet(step, qkvz, g.normProject(h, norm, w.gateProj), w, state);
  const prologue: Prologue = { kind: "gatedHeadNorm", norm: w.norm, gate: qkvz };
  return project(g, o, w.outProj, step.phase, { prologue, residual: h });
}

/** h + attention(norm(h)). */
function attention(g: Graph, h: Tensor, norm: Norm, w: AttentionMixer, cache: KvCache, step: Step): Tensor {
  const qkv = project(g, h, w.inProj, step.phase, normed(norm));
  return project(g, g.attention(step, qkv, w, cache), w.outProj, step.phase, { residual: h });
}

/** h + down(silu(gate(u)) * up(u)), with u = norm(h). */
function mlp(g: Graph, h: Tensor, w: LayerWeights, phase: Phase): Tensor {
  const gated = project(g, h, w.gateUp, phase, normed(w.postAttentionNorm));
  return project(g, gated, w.down, phase, { residual: h });
}

/**
 * The step's tokens → the residual stream at its start and after each layer, each [rows, hidden]. The rows that
 * `features` has take the place of their tokens' embeddings.
 */
export function backbone(
  g: Graph,
  w: ModelWeights,
  state: ModelState,
  step: Step,
  features?: Rows,
): Tensor[] {
  let h = g.embed(step, w.embedding, w.embeddingRotation);
  if (features) g.copyRows(features, rowsOf(h), h.rows, h.width);
  const stream = [h];
  for (const [index, layer] of w.layers.entries()) {
    const { inputNorm, mixer } = layer;
    h =
      mixer.kind === "full_attention"
        ? attention(g, h, inputNorm, mixer, state.cache(index), step)
        : deltaNet(g, h, inputNorm, mixer, state.recurrent(index), step);
    h = mlp(g, h, layer, step.phase);
    stream.push(h);
  }
  return stream;
}

/** [rows, hidden] → logits, [rows, vocab]. */
export function head(g: Graph, h: Tensor, w: ModelWeights, phase: Phase): Tensor {
  return project(g, h, w.head, phase, normed(w.norm));
}
