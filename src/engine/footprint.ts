import { type DflashPack, MAX_DEPTH } from "../checkpoint/drafter-types.ts";
import type { Geometry } from "../checkpoint/types.ts";
import { ringBytes } from "../drafters/dflash.ts";
import { CONV_TAPS, DELTA_HEAD, journalWidth, KV_BLOCK, type KvBits, kvBlockBytes } from "../graph/ops.ts";
import { BACKLOG_ROWS } from "./backlog.ts";

/** Device memory that depends on how the engine is used, known before anything is loaded. */
export interface Footprint {
  /** For each of the engine's `slots`. */
  readonly slotBytes: number;
  /** For each entry of the prefix cache. */
  readonly checkpointBytes: number;
  /** For each token in the KV pool. */
  readonly kvTokenBytes: number;
}

export type DrafterKind = { readonly mode: "mtp" } | Pick<DflashPack, "mode" | "geometry">;

export function footprint(
  geometry: Geometry,
  drafter?: DrafterKind,
  maxTentative = drafter ? MAX_DEPTH[drafter.mode] : 0,
  kvBits: KvBits = 16,
): Footprint {
  const { layers, hidden, deltaNet } = geometry;
  const recurrent = layers.filter((kind) => kind === "linear_attention").length;
  const matrices = 4 * recurrent * deltaNet.valueHeads * DELTA_HEAD ** 2;
  const bank = 4 * recurrent * (CONV_TAPS - 1 + maxTentative) * journalWidth(deltaNet);
  const own = { state: 0, reads: 0, kvLayers: 0 };
  if (drafter?.mode === "mtp")
    Object.assign(own, { state: 4 * (maxTentative + 1) * hidden, reads: 2, kvLayers: 1 });
  if (drafter?.mode === "dflash") {
    own.state = drafter.geometry.layers * ringBytes(drafter.geometry);
    own.reads = drafter.geometry.taps.length;
  }
  const checkpointBytes = matrices + bank + own.state;
  const words =
    BACKLOG_ROWS * own.reads * hidden + geometry.vocab + Math.ceil(geometry.maxPositions / KV_BLOCK);
  const kvLayers = layers.length - recurrent + own.kvLayers;
  return {
    slotBytes: checkpointBytes + bank + 4 * words,
    checkpointBytes,
    kvTokenBytes: (kvLayers * kvBlockBytes(geometry.attention.kvHeads, kvBits)) / KV_BLOCK,
  };
}
