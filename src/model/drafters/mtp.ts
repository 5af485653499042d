// The multi-token-prediction head: one attention layer that takes the target's state at position t and the
// token at t + 1, and predicts the token at t + 2. Row t of its cache comes from that pair.

import type { Backend } from "../../graph/backend.ts";
import type { Feed } from "../../graph/feed.ts";
import { type Graph, rowsOf, tensor } from "../../graph/graph.ts";
import type { Norm, Rows } from "../../graph/ops.ts";
import { recordPerRow } from "../../graph/sampling.ts";
import type { Step } from "../../graph/step.ts";
import type { DenseMatrix, DeviceBuffer, Region, Tensor } from "../../graph/tensor.ts";
import type { ModelConfig } from "../../weights/types.ts";
import { embed } from "../linear.ts";
import { head, type Model } from "../model.ts";
import { loadRope } from "../rope.ts";
import type { State } from "../state.ts";
import {
  type DraftBatch,
  type DraftBlock,
  type Drafter,
  type DrafterDeclaration,
  type DraftTrace,
  indexPerRow,
  moved,
} from "./drafter.ts";
import type { DrafterLoader, DraftLayer } from "./loader.ts";

const CACHE = "mtp.kv";
const STATES = "mtp.states";

export function declareMtp({ layers, hidden }: ModelConfig, maxTentative: number): DrafterDeclaration {
  return {
    reads: [0, layers.length],
    state: [
      { name: CACHE, kind: "paged" },
      { name: STATES, kind: "saved", bytes: 4 * (maxTentative + 1) * hidden },
    ],
  };
}

export class MtpHead implements Drafter {
  readonly reads: readonly number[];
  private readonly embeddingNorm: Norm;
  private readonly stateNorm: Norm;
  private readonly fc: DenseMatrix;
  private readonly layer: DraftLayer;
  private readonly norm: Norm;
  /** [slot, position % keptStates, hidden]: the target's state wherever a sequence may yet be cut. */
  private readonly states: DeviceBuffer;
  private readonly keptStates: number;

  constructor(
    private readonly backend: Backend,
    load: DrafterLoader,
    private readonly config: ModelConfig,
    private readonly target: Model,
    private readonly state: State,
    maxTentative: number,
  ) {
    this.reads = declareMtp(config, maxTentative).reads;
    this.embeddingNorm = load.norm("pre_fc_norm_embedding");
    this.stateNorm = load.norm("pre_fc_norm_hidden");
    this.fc = load.matrix(["fc"]);
    this.layer = load.layer(0, {
      ...config.attention,
      gated: true,
      rope: loadRope(backend, config.attention),
    });
    this.norm = load.norm("norm");
    this.keptStates = maxTentative + 1;
    this.states = state.buffer(STATES);
  }

  propose(
    g: Graph,
    feed: Feed<DraftBatch>,
    { streams, depth, sampled, tokens, counts, biases }: DraftBlock,
  ): DraftTrace {
    const shape = {
      phase: "decode",
      rowCount: this.backend.bucket(streams, "decode"),
      segmentCount: streams,
    } as const;
    const last = feed.integers(streams, ({ drafted }) =>
      drafted.map(({ slot, start }) => this.stateAt(slot, start - 1)),
    );
    let state = tensor(shape.rowCount, this.config.hidden);
    g.copyRows(this.stateRows(last), rowsOf(state), streams, state.width);

    const column = (i: number): Rows => ({ place: tokens, stride: depth + 1, column: i });
    const trace: DraftTrace = [];
    for (let i = 0; i < depth; i++) {
      const step = feed.step(shape, ({ drafted }) =>
        drafted.map((segment) => moved(segment, segment.start - 1 + i, segment.tokens.slice(0, 1))),
      );
      g.copyRows(column(i), { place: step.tokens, stride: 1, column: 0 }, streams, 1);
      const u = this.decoderLayer(g, this.fuse(g, embed(g, step, this.target.embedding), state), step);
      const logits = head(g, u, { ...this.target, norm: this.norm }, "decode");
      const records = sampled && recordPerRow(feed, logits.rows, ({ draws }, stream) => draws?.[stream]?.[i]);
      const chosen = records ? g.sample(logits, { records, tokens, counts, biases }) : g.topK(logits, 1);
      g.copyRows(rowsOf(chosen), column(i + 1), streams, 1);
      state = g.norm(u, this.norm);
      trace.push({ hidden: state, logits, rows: streams });
    }
    return trace;
  }

  /** Each row's token meets the state before it, so the cache is what a fresh prefill would give. */
  observe(g: Graph, feed: Feed<DraftBatch>, step: Step, [embedding, last]: readonly Tensor[]): void {
    const states = g.norm(last, this.target.norm);
    const { rows, width } = states;

    const before = tensor(rows, width);
    if (rows > 1) g.copyRows(rowsOf(states), { ...rowsOf(before), column: width }, rows - 1, width);
    const earlier = indexPerRow(feed, rows, ({ slot, start }, i) =>
      i === 0 && start > 0 ? this.stateAt(slot, start - 1) : -1,
    );
    g.copyRows(this.stateRows(earlier), rowsOf(before), rows, width);
    const kept = indexPerRow(feed, rows, ({ slot, start, tokens, tentative }, i) =>
      i >= tokens.length - tentative - 1 ? this.stateAt(slot, start + i) : -1,
    );
    g.copyRows(rowsOf(states), this.stateRows(kept), rows, width);

    const shifted = feed.step(step, ({ segments }) =>
      segments.map((segment) => moved(segment, segment.start - 1)),
    );
    const { inputNorm, storeProj, attention } = this.layer;
    const kv = g.denseMatmul(g.norm(this.fuse(g, embedding, before), inputNorm), storeProj);
    g.attention(shifted, kv, { ...attention, heads: 0 }, this.state.cache(CACHE));
  }

  private fuse(g: Graph, embedding: Tensor, state: Tensor): Tensor {
    return g.denseMatmul(
      g.concat([g.norm(embedding, this.embeddingNorm), g.norm(state, this.stateNorm)]),
      this.fc,
    );
  }

  private decoderLayer(g: Graph, x: Tensor, step: Step): Tensor {
    const w = this.layer;
    const qkv = g.denseMatmul(g.norm(x, w.inputNorm), w.inProj);
    const h = g.denseMatmul(g.attention(step, qkv, w.attention, this.state.cache(CACHE)), w.outProj, x);
    return g.denseMatmul(g.denseMatmul(g.norm(h, w.postAttentionNorm), w.gateUp), w.down, h);
  }

  private stateAt(slot: number, position: number): number {
    return slot * this.keptStates + (position % this.keptStates);
  }

  private stateRows(indices: Region): Rows {
    return { place: { buffer: this.states, offset: 0 }, stride: this.config.hidden, column: 0, indices };
  }
}
