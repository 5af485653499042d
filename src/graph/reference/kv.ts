import { KV_BLOCK, KV_GROUP, type KvBits, kvTileBytes } from "../ops.ts";
import { run } from "./memory.ts";

const MAX_CODE = 127;
const MAX_F16 = 65504;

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
      for (let group = 0; group < scales.length; group++) {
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
      const x = new Float32Array(codes.length);
      for (let group = 0; group < scales.length; group++) {
        const scale = scales[group];
        for (let i = group * KV_GROUP; i < (group + 1) * KV_GROUP; i++) x[i] = codes[i] * scale;
      }
      return x;
    },
  };
}

/** Token `at` of a tile of a KvCache's pool. */
export function poolEntry(pool: ArrayBuffer, headDim: number, bits: KvBits, tile: number, at: number): Entry {
  const start = tile * kvTileBytes(headDim, bits);
  if (bits === 16) return halfEntry(new Float16Array(pool, start + 2 * at * headDim, headDim));
  const groups = headDim / KV_GROUP;
  return byteEntry(
    new Int8Array(pool, start + at * headDim, headDim),
    new Float16Array(pool, start + KV_BLOCK * headDim + 2 * at * groups, groups),
  );
}
