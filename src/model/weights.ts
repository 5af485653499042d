import { type Backend, upload } from "../graph/backend.ts";
import type { AttentionWeights, DeltaNetWeights, Norm, Rope, Rotation } from "../graph/ops.ts";
import type { DeviceBuffer, EmbeddingTable, Matrix } from "../graph/tensor.ts";
import { type Checkpoint, type Geometry, GROUP, type TernarySource } from "../weights/types.ts";

/**
 * MLX normalises the delta net's queries and keys with 1e-6 added to the mean of 128 squares, where Hugging
 * Face adds it to their sum. Goldens come from MLX.
 */
const LENGTH_EPSILON = 1.28e-4;
const EMBEDDING_ROWS_A_PIECE = 4096;

/** A ternary matrix, and the rotation of its input. */
export interface Projection {
  readonly matrix: Matrix;
  readonly rotation: Rotation;
}

export interface DeltaNetMixer extends DeltaNetWeights {
  readonly kind: "linear_attention";
  /** in_proj_qkv, then in_proj_z. */
  readonly inProj: Projection;
  /** in_proj_a, then in_proj_b. */
  readonly gateProj: DeviceBuffer;
  readonly norm: Norm;
  readonly outProj: Projection;
}

export interface AttentionMixer extends AttentionWeights {
  readonly kind: "full_attention";
  /** q_proj, k_proj, then v_proj. */
  readonly inProj: Projection;
  readonly outProj: Projection;
}

export interface LayerWeights {
  readonly inputNorm: Norm;
  readonly mixer: DeltaNetMixer | AttentionMixer;
  readonly postAttentionNorm: Norm;
  readonly gateUp: Projection;
  readonly down: Projection;
}

export interface ModelWeights {
  readonly embedding: EmbeddingTable;
  readonly embeddingRotation: Rotation;
  readonly layers: readonly LayerWeights[];
  readonly norm: Norm;
  readonly head: Projection;
}

function loadEmbedding(backend: Backend, source: TernarySource): EmbeddingTable {
  const { outputs, inputs: width } = source;
  const table = {
    codes: backend.allocate((outputs * width) / 4),
    scales: backend.allocate((2 * outputs * width) / GROUP),
    width,
  };
  const allCodes = new Uint32Array((EMBEDDING_ROWS_A_PIECE * width) / 16);
  const allScales = new Uint16Array((EMBEDDING_ROWS_A_PIECE * width) / GROUP);
  for (let first = 0; first < outputs; first += EMBEDDING_ROWS_A_PIECE) {
    const rows = Math.min(EMBEDDING_ROWS_A_PIECE, outputs - first);
    const codes = allCodes.subarray(0, (rows * width) / 16);
    const scales = allScales.subarray(0, (rows * width) / GROUP);
    source.readRows(first, rows, codes, scales);
    backend.write({ buffer: table.codes, offset: (first * width) / 4 }, codes);
    backend.write({ buffer: table.scales, offset: (2 * first * width) / GROUP }, scales);
  }
  return table;
}

/** Frequencies take the time, height and width positions in turn, until an axis has had its share. */
export function loadRope(
  backend: Backend,
  attention: Pick<Geometry["attention"], "ropeDim" | "ropeTheta" | "ropeSections">,
): Rope {
  const pairs = attention.ropeDim / 2;
  const frequencies = Float32Array.from({ length: pairs }, (_, i) => attention.ropeTheta ** (-i / pairs));
  const axes = Int32Array.from({ length: pairs }, (_, i) =>
    i < 3 * attention.ropeSections[i % 3] ? i % 3 : 0,
  );
  return { pairs, frequencies: upload(backend, frequencies), axes: upload(backend, axes), scale: 1 };
}

/** Streams a checkpoint onto a device. The weights last as long as the back end. */
export function loadWeights(backend: Backend, checkpoint: Checkpoint): ModelWeights {
  const { geometry } = checkpoint;
  const rope = loadRope(backend, geometry.attention);
  const signsByWidth = new Map<number, DeviceBuffer>();

  const rotation = (width: number): Rotation => {
    const buffer = signsByWidth.get(width) ?? upload(backend, checkpoint.signs(width));
    signsByWidth.set(width, buffer);
    return { block: 1024, signs: buffer };
  };
  const floats = (name: string): DeviceBuffer => upload(backend, checkpoint.floats(name));
  const norm = (path: string): Norm => ({ gain: floats(`${path}.weight`), epsilon: geometry.normEpsilon });
  const projection = (matrix: Matrix): Projection => ({ matrix, rotation: rotation(matrix.inputs) });
  const stacked = (base: string, ...names: string[]): Projection =>
    projection(backend.loadMatrix({ stacked: names.map((name) => checkpoint.ternary(base + name)) }));

  const deltaNet = (base: string): DeltaNetMixer => {
    const [a, b] = [
      checkpoint.floats(`${base}in_proj_a.weight`),
      checkpoint.floats(`${base}in_proj_b.weight`),
    ];
    const gateProj = backend.allocate(a.byteLength + b.byteLength);
    backend.write({ buffer: gateProj, offset: 0 }, a);
    backend.write({ buffer: gateProj, offset: a.byteLength }, b);
    const decayRate = checkpoint.decayRates(base.slice(0, -1));
    return {
      kind: "linear_attention",
      keyHeads: geometry.deltaNet.keyHeads,
      valueHeads: geometry.deltaNet.valueHeads,
      inProj: stacked(base, "in_proj_qkv", "in_proj_z"),
      gateProj,
      conv: floats(`${base}conv1d.weight`),
      decayRate: upload(backend, decayRate),
      decayBias: floats(`${base}dt_bias`),
      lengthEpsilon: LENGTH_EPSILON,
      norm: norm(`${base}norm`),
      outProj: stacked(base, "out_proj"),
    };
  };
  const attention = (base: string): AttentionMixer => ({
    kind: "full_attention",
    heads: geometry.attention.heads,
    kvHeads: geometry.attention.kvHeads,
    headDim: geometry.attention.headDim,
    gated: true,
    inProj: stacked(base, "q_proj", "k_proj", "v_proj"),
    queryNorm: norm(`${base}q_norm`),
    keyNorm: norm(`${base}k_norm`),
    rope,
    outProj: stacked(base, "o_proj"),
  });

  return {
    embedding: loadEmbedding(backend, checkpoint.ternary("model.embed_tokens")),
    embeddingRotation: rotation(geometry.hidden),
    layers: geometry.layers.map((kind, index) => {
      const base = `model.layers.${index}.`;
      const [gate, up] = [
        checkpoint.ternary(`${base}mlp.gate_proj`),
        checkpoint.ternary(`${base}mlp.up_proj`),
      ];
      return {
        inputNorm: norm(`${base}input_layernorm`),
        mixer: kind === "full_attention" ? attention(`${base}self_attn.`) : deltaNet(`${base}linear_attn.`),
        postAttentionNorm: norm(`${base}post_attention_layernorm`),
        gateUp: projection(backend.loadMatrix({ gate, up })),
        down: stacked(base, "mlp.down_proj"),
      };
    }),
    norm: norm("model.norm"),
    head: stacked("", "lm_head"),
  };
}
