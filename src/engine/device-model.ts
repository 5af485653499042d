import { type DrafterPack, MAX_DEPTH } from "../checkpoint/drafter-types.ts";
import type { Geometry, Pack } from "../checkpoint/types.ts";
import { Dflash } from "../drafters/dflash.ts";
import type { Drafter } from "../drafters/drafter.ts";
import { DrafterLoader } from "../drafters/loader.ts";
import { MtpHead } from "../drafters/mtp.ts";
import type { Backend } from "../graph/backend.ts";
import { CONV_TAPS, DELTA_HEAD, journalWidth, type KvCache, type RecurrentState } from "../graph/ops.ts";
import type { DeviceBuffer, Region } from "../graph/tensor.ts";
import type { TowerState } from "../model/tower.ts";
import { loadWeights, type TowerWeights } from "../model/weights.ts";
import { Backlog } from "./backlog.ts";
import { KvPool, type KvPoolOptions } from "./kv-pool.ts";

export interface DeviceModelOptions extends Omit<KvPoolOptions, "layers"> {
  readonly maxTentative: number;
  readonly drafter?: DrafterPack;
  readonly drafterBits?: 4 | 8;
}

export interface Span extends Region {
  readonly bytes: number;
}

export function defaultTentative(drafter: Pick<DrafterPack, "mode"> | undefined): number {
  return drafter ? MAX_DEPTH[drafter.mode] : 0;
}

/** Of one delta-net layer in one slot. A journal has two banks. */
export function recurrentSizes({ deltaNet }: Geometry, maxTentative: number) {
  const journalRows = CONV_TAPS - 1 + maxTentative;
  return {
    journalRows,
    matrixBytes: 4 * deltaNet.valueHeads * DELTA_HEAD ** 2,
    bankBytes: 4 * journalRows * journalWidth(deltaNet),
  };
}

/** All that an engine keeps on its device between passes: the weights, and the state of each slot. */
export class DeviceModel implements TowerState {
  readonly weights: TowerWeights;
  readonly kv: KvPool;
  /** The sample op's. */
  readonly counts: DeviceBuffer;
  readonly drafter: Drafter | undefined;
  readonly backlog: Backlog | undefined;
  private readonly states = new Map<number, RecurrentState>();

  /** `beforeMove` is the KV pool's. */
  constructor(
    backend: Backend,
    pack: Pack,
    private readonly options: DeviceModelOptions,
    beforeMove: () => void,
  ) {
    const { slots, maxTentative, drafter } = options;
    const { geometry } = pack;
    this.weights = loadWeights(backend, pack);
    const { journalRows, matrixBytes, bankBytes } = recurrentSizes(geometry, maxTentative);
    for (const [layer, kind] of geometry.layers.entries()) {
      if (kind !== "linear_attention") continue;
      const matrices = backend.allocate(slots * matrixBytes);
      this.states.set(layer, { matrices, journal: backend.allocate(2 * slots * bankBytes), journalRows });
    }
    // The MTP head's cache is one more layer of the pool.
    const layers = [...geometry.layers.keys()].filter((layer) => !this.states.has(layer));
    if (drafter?.mode === "mtp") layers.push(geometry.layers.length);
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

  private loadDrafter(backend: Backend, geometry: Geometry, pack: DrafterPack): Drafter {
    const { slots, maxTentative, drafterBits } = this.options;
    const load = new DrafterLoader(backend, pack, drafterBits);
    switch (pack.mode) {
      case "mtp": {
        const cache = () => this.cache(geometry.layers.length);
        return new MtpHead(backend, load, geometry, this.weights, { slots, maxTentative, cache });
      }
      case "dflash":
        return new Dflash(backend, pack, load, this.weights, slots);
    }
  }
}
