import { ATTENTION_HEAD, KV_BLOCK, KV_GROUP, KV8_TILE_BYTES, type KvBits } from "../ops.ts";
import { run } from "./memory.ts";

const MAX_CODE = 127;
const MAX_F16 = 65504;
const GROUPS = ATTENTION_HEAD / KV_GROUP;

/** The place of one token's key or value, for one head. */
export interface Entry {
  store(x: Float32Array): void;
  load(): Float16Array | Float32Array;
}

export function halfEntry(place: Float16Array): Entry {
  return { store: (x) => place.set(x), load: () => place };
}

function roundToEven(x: number): number {
  const nearest = Math.round(x);
  return nearest - x === 0.5 && nearest % 2 !== 0 ? nearest - 1 : nearest;
}

function byteEntry(codes: Int8Array, scales: Float16Array): Entry {
  return {
    store(x) {
      for (let group = 0; group < GROUPS; group++) {
        const values = run(x, group, KV_GROUP);
        const largest = values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
        scales[group] = Math.min(Math.fround(largest / MAX_CODE), MAX_F16);
        const scale = scales[group];
        for (let i = 0; i < KV_GROUP; i++) {
          const code = scale > 0 ? roundToEven(Math.fround(values[i] / scale)) : 0;
          codes[group * KV_GROUP + i] = Math.max(-MAX_CODE, Math.min(MAX_CODE, code));
        }
      }
    },
    load() {
      const x = new Float32Array(ATTENTION_HEAD);
      for (let group = 0; group < GROUPS; group++) {
        const scale = scales[group];
        for (let i = group * KV_GROUP; i < (group + 1) * KV_GROUP; i++) x[i] = codes[i] * scale;
      }
      return x;
    },
  };
}

/** Token `at` of a tile of a KvCache's pool. */
export function poolEntry(pool: ArrayBuffer, bits: KvBits, tile: number, at: number): Entry {
  if (bits === 16)
    return halfEntry(new Float16Array(pool, 2 * (tile * KV_BLOCK + at) * ATTENTION_HEAD, ATTENTION_HEAD));
  const start = tile * KV8_TILE_BYTES;
  return byteEntry(
    new Int8Array(pool, start + at * ATTENTION_HEAD, ATTENTION_HEAD),
    new Float16Array(pool, start + KV_BLOCK * ATTENTION_HEAD + 2 * at * GROUPS, GROUPS),
  );
}
