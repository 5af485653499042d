// What a sequence keeps on the device between forwards. Each part of the engine declares its own, before any is allocated.

import { CONV_TAPS, DELTA_HEAD, journalWidth, type KvCache, type RecurrentState } from "../graph/ops.ts";
import type { DeviceBuffer } from "../graph/tensor.ts";
import { deltaNetOf, type ModelConfig } from "../weights/types.ts";

/** A layer of the KV pool, whose blocks all have the size of the target's. */
interface PagedSpec {
  readonly name: string;
  readonly kind: "paged";
}

/**
 * A buffer with an equal part for each slot.
 *
 * - `saved`: a snapshot copies the slot's `bytes`.
 * - `banked`: a slot has two banks of `bytes`, and a snapshot copies the live one.
 * - `derived`: no snapshot needs it, since it is empty then or follows from the tokens.
 */
export interface SlotSpec {
  readonly name: string;
  readonly kind: "saved" | "banked" | "derived";
  readonly bytes: number;
}

export type StateSpec = PagedSpec | SlotSpec;

/** The memory that was allocated for the declarations, by their names. */
export interface State {
  buffer(name: string): DeviceBuffer;
  /** Its buffer changes when the pool grows. */
  cache(name: string): KvCache;
}

export const cacheName = (layer: number): string => `layers.${layer}.kv`;
const matricesName = (layer: number): string => `layers.${layer}.matrices`;
const journalName = (layer: number): string => `layers.${layer}.journal`;
const journalRowsFor = (unsettled: number): number => CONV_TAPS - 1 + unsettled;

/** The target's: a KV cache for each attention layer, and matrices and a journal for each delta net, with room for `unsettled` rows. */
export function declareLayers(config: ModelConfig, unsettled: number): StateSpec[] {
  return config.layers.flatMap((kind, layer): StateSpec[] => {
    if (kind === "full_attention") return [{ name: cacheName(layer), kind: "paged" }];
    const heads = deltaNetOf(config);
    const journalBytes = 4 * journalRowsFor(unsettled) * journalWidth(heads);
    return [
      { name: matricesName(layer), kind: "saved", bytes: 4 * heads.valueHeads * DELTA_HEAD ** 2 },
      { name: journalName(layer), kind: "banked", bytes: journalBytes },
    ];
  });
}

export function recurrentState(state: State, layer: number, unsettled: number): RecurrentState {
  return {
    matrices: state.buffer(matricesName(layer)),
    journal: state.buffer(journalName(layer)),
    journalRows: journalRowsFor(unsettled),
  };
}
