import { z } from "zod";
import { EngineError } from "../../errors.ts";
import { tensor } from "../../graph/graph.ts";
import {
  ATTENTION_HEAD,
  type AttentionOp,
  DELTA_HEAD,
  type DeltaNetOp,
  HADAMARD_BLOCK,
  type NormProjectOp,
  type Op,
  type TopKOp,
} from "../../graph/ops.ts";
import type { Precision } from "../../graph/tensor.ts";
import {
  bindAttention,
  bindDeltaNet,
  bindEmbed,
  bindNormProject,
  bindPickRows,
  bindTopK,
} from "../arguments.ts";
import { ceilDiv, type Launch, type Lowered, launch, roundUp } from "../launch.ts";
import type { Facts } from "../library.ts";
import type { Lowering } from "../lowering.ts";
import { CUDA_CONSTANTS } from "./params.ts";
import { type Card, decodeProduct, PREFILL_TILES, prefillProduct, rotate, rotatedBytes } from "./products.ts";

const { DELTA_SLICE, DELTA_THREADS, DENSE_OUTPUTS, DENSE_ROWS, TILE_ROWS } = CUDA_CONSTANTS;
const { KEY_TILE, KV_STRIDE, MAX_SPLITS, QUERY_TILE, SPLIT_STRIDE } = CUDA_CONSTANTS;
const TOP_K_SLICE = 2048;

function deltaNet(op: DeltaNetOp): Launch {
  const { keyHeads, valueHeads } = op.weights;
  const headsPerBlock = [3, 2, 1].find((heads) => (valueHeads / keyHeads) % heads === 0) as number;
  const grid = [(valueHeads / headsPerBlock) * (DELTA_HEAD / DELTA_SLICE), op.step.segmentCount] as const;
  return launch("delta_net", bindDeltaNet(op), { grid, threads: DELTA_THREADS });
}

function attention(op: AttentionOp): Launch[] {
  const { heads, kvHeads } = op.weights;
  const { rows } = op.mixed;
  const rowsPerBlock = Math.floor(QUERY_TILE / (heads / kvHeads));
  if (rowsPerBlock < 1) {
    const message = `CUDA attention takes at most ${QUERY_TILE} query heads for each KV head. Use --backend cpu.`;
    throw new EngineError("unsupported_model", message);
  }
  const split = op.step.phase === "decode";
  const bound = bindAttention(op, {
    queries: tensor(rows * heads, ATTENTION_HEAD / 2),
    partials: split ? tensor(rows * heads * MAX_SPLITS, SPLIT_STRIDE) : undefined,
    splits: split ? MAX_SPLITS : 1,
  });
  const store = launch("attention_store", bound, {
    grid: [ceilDiv(heads + 2 * kvHeads, 4), rows],
    threads: 128,
  });
  const block = { threads: 2 * QUERY_TILE, sharedBytes: 2 * 2 * KEY_TILE * KV_STRIDE * 2 };
  if (!split) {
    return [
      store,
      launch("attention_whole", bound, { ...block, grid: [1, kvHeads, ceilDiv(rows, rowsPerBlock)] }),
    ];
  }
  return [
    store,
    launch("attention_split", bound, { ...block, grid: [MAX_SPLITS, kvHeads, rows] }),
    launch("attention_merge", bound, { grid: [heads, rows], threads: ATTENTION_HEAD }),
  ];
}

function topK(op: TopKOp): Launch[] {
  const slices = ceilDiv(op.x.width, TOP_K_SLICE);
  const bound = bindTopK(op, { slices, partials: tensor(op.x.rows, 2 * slices * op.k) });
  return [
    launch("top_k_slices", bound, { grid: [slices, op.x.rows], threads: 256 }),
    launch("top_k_merge", bound, { grid: [op.x.rows], threads: 256 }),
  ];
}

function lowerOp(op: Op, side: NormProjectOp | undefined, card: Card): Launch[] {
  switch (op.kind) {
    case "embed":
      return [
        launch("embed", bindEmbed(op), { grid: [op.out.width / HADAMARD_BLOCK, op.out.rows], threads: 256 }),
      ];
    case "rotate":
      return [rotate(op, card)];
    case "product":
      return [op.x.phase === "decode" ? decodeProduct(op, side, card) : prefillProduct(op, card)];
    case "normProject": {
      const grid = [ceilDiv(op.out.width, DENSE_OUTPUTS), ceilDiv(op.out.rows, DENSE_ROWS)] as const;
      return [launch("norm_project", bindNormProject(op), { grid, threads: 384 })];
    }
    case "deltaNet":
      return [deltaNet(op)];
    case "attention":
      return attention(op);
    case "pickRows":
      return [launch("pick_rows", bindPickRows(op), { grid: [op.out.rows], threads: 256 })];
    case "topK":
      return topK(op);
  }
}

/** A dense projection that follows a decode product, and does not need it, rides in the product's launch. */
function sideOf(op: Op, next: Op | undefined): NormProjectOp | undefined {
  if (op.kind !== "product" || op.x.phase !== "decode" || next?.kind !== "normProject") return undefined;
  return next.x !== op.out && next.x.rows === op.x.rows && next.x.width === op.x.width ? next : undefined;
}

export function cudaLowering(facts: Facts, precision: Precision, prefillTiles = PREFILL_TILES): Lowering {
  const { sharedBytes } = z.object({ sharedBytes: z.int() }).parse(facts);
  const card: Card = { multiprocessors: facts.units, sharedBytes, precision, prefillTiles };
  return {
    rowTile: TILE_ROWS,
    prefillRows: 1024,
    bucket: (rows, phase) => (phase === "prefill" ? roundUp(rows, 64) : rows <= 18 ? rows : roundUp(rows, 8)),
    rotatedBytes: (x) => rotatedBytes(x, card),
    repackShape: (rows, inputs) => ({ grid: [inputs / HADAMARD_BLOCK, rows / TILE_ROWS], threads: 256 }),
    probeShape: () => ({ grid: [4 * card.multiprocessors], threads: 512 }),
    lower: (ops) => {
      const lowered: Lowered[] = [];
      for (let i = 0; i < ops.length; i++) {
        const side = sideOf(ops[i], ops[i + 1]);
        lowered.push({ op: ops[i], launches: lowerOp(ops[i], side, card) });
        if (side) lowered.push({ op: ops[++i], launches: [] });
      }
      return lowered;
    },
  };
}
