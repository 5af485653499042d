// DFlash 2: a small transformer that fills in a whole block of mask tokens at once. It sees earlier text only
// as keys and values made from some of the target's residual streams.

import { type Backend, upload, uploadDense } from "../../graph/backend.ts";
import { ringCapacity, WINDOW_HEAD, type WindowCache } from "../../graph/draft-ops.ts";
import type { Feed } from "../../graph/feed.ts";
import { type Graph, rowsOf, tensor } from "../../graph/graph.ts";
import type { KvCache, Norm } from "../../graph/ops.ts";
import { recordPerRow } from "../../graph/sampling.ts";
import type { Step } from "../../graph/step.ts";
import type { DenseMatrix, DeviceBuffer, Tensor } from "../../graph/tensor.ts";
import type { DflashCheckpoint, DflashConfig, ReducedHead } from "../../weights/drafters/types.ts";
import { embed, type Linear } from "../linear.ts";
import { head, type Model } from "../model.ts";
import { loadRope } from "../rope.ts";
import type { State } from "../state.ts";
import type { DraftBatch, DraftBlock, Drafter, DrafterDeclaration, DraftTrace } from "./drafter.ts";
import type { DrafterLoader, DraftLayer } from "./loader.ts";

interface Convolution {
  readonly projection: DenseMatrix;
  readonly base: DeviceBuffer;
}

interface Layer extends DraftLayer {
  readonly attentionConv: Convolution;
  readonly mlpConv: Convolution;
  /** A sliding layer's ring, or a full-attention layer's part of the KV pool, which moves when it grows. */
  readonly cache: WindowCache | (() => KvCache);
}

/** What scores a block's rows. A reduced head has `tokens`: i32, the target's token for each of its outputs. */
interface Head {
  readonly matrix: Linear;
  readonly tokens?: DeviceBuffer;
}

function loadHead(backend: Backend, { head }: Model, reduced: ReducedHead | undefined): Head {
  if (!reduced) return { matrix: head };
  if (head.format !== "ternary") throw new RangeError("A reduced head needs a ternary target.");
  const matrix = backend.loadMatrix({ stacked: [reduced.matrix] });
  return { matrix: { ...head, matrix }, tokens: upload(backend, reduced.tokens) };
}

/** The k best (token, logit) pairs of each of the first `rows` rows. */
function candidatesOf(g: Graph, logits: Tensor, rows: number, k: number, { tokens }: Head): Tensor {
  const pairs = g.topK(logits, k);
  if (!tokens) return pairs;
  const [columns, indices] = [{ place: pairs, stride: 2, column: 0 }, tensor(rows * k, 1)];
  g.copyRows(columns, rowsOf(indices), rows * k, 1);
  g.copyRows({ place: { buffer: tokens, offset: 0 }, stride: 1, column: 0, indices }, columns, rows * k, 1);
  return pairs;
}

/** Every row sees its whole block. With no query heads, it only stores. */
function attend(
  g: Graph,
  step: Step,
  qkv: Tensor,
  { attention, cache }: Layer,
  heads = attention.heads,
): Tensor {
  const weights = { ...attention, heads };
  if ("ring" in cache) return g.windowAttention(step, qkv, weights, cache);
  return g.attention(step, qkv, weights, cache(), { causal: heads === 0 });
}

/** u + Conv(sublayer(Conv(norm(u)))). Both convolutions take their coefficients from the normed input. */
function convolved(
  g: Graph,
  u: Tensor,
  norm: Norm,
  { projection, base }: Convolution,
  blockRows: number,
  sublayer: (v: Tensor) => Tensor,
): Tensor {
  const w = g.norm(u, norm);
  const conv = { coefficients: g.denseMatmul(w, projection), base, blockRows };
  return g.blockConv(sublayer(g.blockConv(w, conv, 0)), conv, 1, u);
}

/** The block's keys and values go into the cache too, where the target's rows will replace them. */
function decoderLayer(g: Graph, u: Tensor, w: Layer, step: Step, blockRows: number): Tensor {
  const h = convolved(g, u, w.inputNorm, w.attentionConv, blockRows, (v) =>
    g.denseMatmul(attend(g, step, g.denseMatmul(v, w.inProj), w), w.outProj),
  );
  return convolved(g, h, w.postAttentionNorm, w.mlpConv, blockRows, (v) =>
    g.denseMatmul(g.denseMatmul(v, w.gateUp), w.down),
  );
}

const stateName = (layer: number): string => `dflash.layers.${layer}.kv`;

/** A sliding layer keeps its keys and values in a ring, and a full-attention layer in the KV pool. */
export function declareDflash(config: DflashConfig): DrafterDeclaration {
  const { layers, fullLayers, kvHeads, window, taps } = config;
  const bytes = 2 * kvHeads * ringCapacity(window) * WINDOW_HEAD * Float16Array.BYTES_PER_ELEMENT;
  return {
    reads: taps.map((layer) => layer + 1),
    state: Array.from({ length: layers }, (_, layer) => {
      const name = stateName(layer);
      return fullLayers.includes(layer) ? { name, kind: "paged" } : { name, kind: "saved", bytes };
    }),
  };
}

export class Dflash implements Drafter {
  readonly reads: readonly number[];
  private readonly config: DflashConfig;
  private readonly fc: DenseMatrix;
  private readonly contextNorm: Norm;
  private readonly layers: readonly Layer[];
  private readonly norm: Norm;
  private readonly head: Head;
  private readonly featureProj: DenseMatrix;
  private readonly codebooks: { readonly predecessors: DeviceBuffer; readonly successors: DeviceBuffer };

  constructor(
    private readonly backend: Backend,
    checkpoint: DflashCheckpoint,
    load: DrafterLoader,
    private readonly target: Model,
    state: State,
  ) {
    const { layers, heads, kvHeads, ropeTheta, ropeScaling, window, fullLayers } = checkpoint.config;
    const rope = loadRope(backend, { ropeDim: WINDOW_HEAD, ropeTheta, ropeScaling, ropeSections: [0, 0, 0] });
    const capacity = ringCapacity(window);
    const convolution = (path: string): Convolution => ({
      projection: load.matrix([`${path}.kernel_projection`]),
      base: load.floats(`${path}.base_kernel`),
    });
    const codebook = (name: string): DeviceBuffer =>
      uploadDense(backend, checkpoint.matrix(`candidate_selector.${name}_codebook`)).data;
    this.reads = declareDflash(checkpoint.config).reads;
    this.config = checkpoint.config;
    this.fc = load.matrix(["fc"]);
    this.contextNorm = load.norm("hidden_norm");
    this.layers = Array.from({ length: layers }, (_, index) => ({
      ...load.layer(index, { heads, kvHeads, headDim: WINDOW_HEAD, gated: false, rope }),
      attentionConv: convolution(`layers.${index}.attention_conv`),
      mlpConv: convolution(`layers.${index}.mlp_conv`),
      cache: fullLayers.includes(index)
        ? () => state.cache(stateName(index))
        : { ring: state.buffer(stateName(index)), capacity, window },
    }));
    this.norm = load.norm("norm");
    this.head = loadHead(backend, target, checkpoint.reducedHead);
    this.featureProj = load.matrix(["candidate_selector.hidden_projection"]);
    this.codebooks = { predecessors: codebook("predecessor"), successors: codebook("successor") };
  }

  propose(g: Graph, feed: Feed<DraftBatch>, { streams, depth, tokens, counts }: DraftBlock): DraftTrace {
    const { backend, config, target } = this;
    const rowCount = backend.bucket(streams * (depth + 1), "decode");
    const step = feed.step({ phase: "decode", rowCount, segmentCount: streams }, ({ drafted }) =>
      drafted.map((segment) => ({ ...segment, tokens: segment.tokens.map(() => config.maskToken) })),
    );
    const anchors = { stride: depth + 1, column: 0 };
    g.copyRows({ ...anchors, place: tokens }, { ...anchors, place: step.tokens }, streams, 1);
    let u = embed(g, step, target.embedding);
    for (const layer of this.layers) u = decoderLayer(g, u, layer, step, depth + 1);

    // A row predicts its own position, so the anchors' rows are dropped.
    const rows = streams * depth;
    const masked = feed.integers(rows, () =>
      Array.from({ length: rows }, (_, i) => i + 1 + Math.floor(i / depth)),
    );
    u = g.gather(u, masked, rows, backend.bucket(rows, "decode"));
    const hidden = g.norm(u, this.norm);
    const logits = head(g, u, { head: this.head.matrix, norm: this.norm }, "decode");
    g.chain({
      chains: streams,
      depth,
      candidates: candidatesOf(g, logits, rows, config.candidates, this.head),
      features: g.denseMatmul(hidden, this.featureProj),
      records: recordPerRow(feed, rows, ({ draws }, row) => draws?.[Math.floor(row / depth)]?.[row % depth]),
      tokens,
      counts,
      ...this.codebooks,
    });
    return [{ hidden, logits, rows }];
  }

  observe(g: Graph, _feed: Feed<DraftBatch>, step: Step, taps: readonly Tensor[]): void {
    const context = g.norm(g.denseMatmul(g.concat(taps), this.fc), this.contextNorm);
    for (const layer of this.layers) attend(g, step, g.denseMatmul(context, layer.storeProj), layer, 0);
  }
}
