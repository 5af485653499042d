import type { Backend } from "../graph/backend.ts";
import { CONV_TAPS, DELTA_HEAD, journalWidth, type KvCache, type RecurrentState } from "../graph/ops.ts";
import type { DeviceBuffer, Region } from "../graph/tensor.ts";
import { Dflash } from "../model/drafters/dflash.ts";
import type { Drafter } from "../model/drafters/drafter.ts";
import { DrafterLoader } from "../model/drafters/loader.ts";
import { MtpHead } from "../model/drafters/mtp.ts";
import { loadModel } from "../model/load.ts";
import type { Model, ModelState } from "../model/model.ts";
import { type DrafterCheckpoint, MAX_DEPTH, pooledLayers } from "../weights/drafters/types.ts";
import type { Checkpoint, Geometry } from "../weights/types.ts";
import { KvPool, type KvPoolOptions } from "./cache/kv-pool.ts";
import { Backlog } from "./speculative/backlog.ts";

const STATELESS_SNAPSHOT_BYTES = 2 ** 18;

export interface DeviceModelOptions extends Omit<KvPoolOptions, "layers"> {
  readonly maxTentative: number;
  readonly drafter?: DrafterCheckpoint;
  readonly drafterBits?: 4 | 8;
}

export interface Span extends Region {
  readonly bytes: number;
}

export function defaultTentative(drafter: Pick<DrafterCheckpoint, "mode"> | undefined): number {
  return drafter ? MAX_DEPTH[drafter.mode] : 0;
}

/** Of one delta-net layer in one slot. A journal has two banks. */
export function recurrentSizes({ deltaNet }: Geometry, maxTentative: number) {
  const journalRows = CONV_TAPS - 1 + maxTentative;
  if (!deltaNet) return { journalRows, matrixBytes: 0, bankBytes: 0 };
  return {
    journalRows,
    matrixBytes: 4 * deltaNet.valueHeads * DELTA_HEAD ** 2,
    bankBytes: 4 * journalRows * journalWidth(deltaNet),
  };
}

/**
 * What a snapshot with this much state takes from the prefix cache's budget. One of a model that keeps only KV has
 * no state, and is charged for the host's record of it, so that the budget still bounds their number.
 */
export function snapshotBytes(stateBytes: number): number {
  return stateBytes || STATELESS_SNAPSHOT_BYTES;
}

/** All that an engine keeps on its device between passes: the weights, and the state of each slot. */
export class DeviceModel implements ModelState {
  readonly geometry: Geometry;
  readonly weights: Model;
  readonly kv: KvPool;
  /** The sample op's. */
  readonly counts: DeviceBuffer;
  readonly drafter: Drafter | undefined;
  readonly backlog: Backlog | undefined;
  private readonly states = new Map<number, RecurrentState>();

  /** `beforeMove` is the KV pool's. */
  constructor(
    backend: Backend,
    checkpoint: Checkpoint,
    private readonly options: DeviceModelOptions,
    beforeMove: () => void,
  ) {
    const { slots, maxTentative, drafter } = options;
    const { geometry } = checkpoint;
    this.geometry = geometry;
    this.weights = loadModel(backend, checkpoint);
    const { journalRows, matrixBytes, bankBytes } = recurrentSizes(geometry, maxTentative);
    for (const [layer, kind] of geometry.layers.entries()) {
      if (kind !== "linear_attention") continue;
      const matrices = backend.allocate(slots * matrixBytes);
      this.states.set(layer, { matrices, journal: backend.allocate(2 * slots * bankBytes), journalRows });
    }
    // A drafter's full-attention layers follow the target's in the pool.
    const layers = [...geometry.layers.keys()].filter((layer) => !this.states.has(layer));
    for (let nth = 0; nth < pooledLayers(drafter); nth++) layers.push(geometry.layers.length + nth);
    this.kv = new KvPool(backend, geometry, { ...options, layers }, beforeMove);
    this.counts = backend.allocate(4 * slots * geometry.vocab);
    this.drafter = drafter && this.loadDrafter(backend, geometry, drafter);
    this.backlog = this.drafter && new Backlog(backend, this.drafter, geometry.hidden, slots);
  }

  recurrent(layer: number): RecurrentState {
    return this.states.get(layer) as RecurrentState;
  }

  cache(layer: number): KvCache {
    return this.kv.cache(layer);
  }

  /** Where a slot's state is, apart from its KV and its backlog, when its journal is in `bank`. */
  stateOf(slot: number, bank: number, drafted: boolean): Span[] {
    const { slots } = this.options;
    const part = (buffer: DeviceBuffer, parts: number, nth: number): Span => {
      const bytes = buffer.bytes / parts;
      return { buffer, offset: nth * bytes, bytes };
    };
    const remembered = drafted && this.drafter ? this.drafter.memory : [];
    return [
      ...[...this.states.values()].flatMap(({ matrices, journal }) => [
        part(matrices, slots, slot),
        part(journal, 2 * slots, 2 * slot + bank),
      ]),
      ...remembered.map((buffer) => part(buffer, slots, slot)),
    ];
  }

  private loadDrafter(backend: Backend, geometry: Geometry, checkpoint: DrafterCheckpoint): Drafter {
    const { slots, maxTentative, drafterBits } = this.options;
    const load = new DrafterLoader(backend, checkpoint, drafterBits);
    const cache = (nth = 0): KvCache => this.cache(geometry.layers.length + nth);
    switch (checkpoint.mode) {
      case "mtp":
        return new MtpHead(backend, load, geometry, this.weights, { slots, maxTentative, cache });
      case "dflash":
        return new Dflash(backend, checkpoint, load, this.weights, { slots, cache });
    }
  }
}
