import { EngineError } from "./errors.ts";

/** Eight trits make 3^8 patterns of 16 bits. */
const TRIT_PATTERNS = Uint16Array.from({ length: 3 ** 8 }, (_, index) => {
  let pattern = 0;
  for (let shift = 0, rest = index; shift < 16; shift += 2, rest = Math.floor(rest / 3))
    pattern |= (rest % 3) << shift;
  return pattern;
});

export function checkSeed(seed: number): void {
  if (Number.isSafeInteger(seed) && seed >= 0) return;
  throw new EngineError("bad_argument", `The seed is ${seed}. Use a whole number from 0 to 2^53 - 1.`);
}

/**
 * Seeded random numbers (SFC32). Only integer and correctly rounded arithmetic is used, so a seed gives the
 * same bits on every platform. Each `stream` of a seed is a sequence of its own.
 */
export class Random {
  private readonly state = new Int32Array(4);
  private readonly single = new Uint32Array(1);

  constructor(seed: number, stream = "") {
    const digest = new Bun.CryptoHasher("sha256").update(`${seed}:${stream}`).digest();
    for (let i = 0; i < this.state.length; i++) this.state[i] = digest.readInt32LE(4 * i);
  }

  /** Fills `target` with random bits. */
  fillWords(target: Uint32Array): Uint32Array {
    const { state } = this;
    let a = state[0];
    let b = state[1];
    let c = state[2];
    let counter = state[3];
    for (let i = 0; i < target.length; i++) {
      const word = (a + b + counter) | 0;
      counter = (counter + 1) | 0;
      a = b ^ (b >>> 9);
      b = (c + (c << 3)) | 0;
      c = (((c << 21) | (c >>> 11)) + word) | 0;
      target[i] = word;
    }
    state[0] = a;
    state[1] = b;
    state[2] = c;
    state[3] = counter;
    return target;
  }

  /** Fills `target` with 2-bit codes, sixteen to a word, each equally likely to be 0, 1 or 2. */
  fillTrits(target: Uint32Array): Uint32Array {
    this.fillWords(target);
    for (let i = 0; i < target.length; i++) {
      const low = Math.imul(target[i] & 0xffff, TRIT_PATTERNS.length) >>> 16;
      const high = Math.imul(target[i] >>> 16, TRIT_PATTERNS.length) >>> 16;
      target[i] = TRIT_PATTERNS[low] | (TRIT_PATTERNS[high] << 16);
    }
    return target;
  }

  uint32(): number {
    return this.fillWords(this.single)[0];
  }

  /** From `low` up to but excluding `high`. */
  uniform(low = 0, high = 1): number {
    return low + (high - low) * (this.uint32() / 0x1_0000_0000);
  }

  /** An integer from 0 up to but excluding `bound`. */
  below(bound: number): number {
    return Math.floor(this.uniform(0, bound));
  }

  /** Bell-shaped: a sum of four uniform draws, so never beyond 3.5 deviations from the mean. */
  normal(mean = 0, deviation = 1): number {
    const first = this.uint32();
    const second = this.uint32();
    const sum = (first & 0xffff) + (first >>> 16) + (second & 0xffff) + (second >>> 16);
    return mean + deviation * Math.sqrt(3) * (sum / 0xffff - 2);
  }

  normals(length: number, mean = 0, deviation = 1): Float32Array {
    return new Float32Array(length).map(() => this.normal(mean, deviation));
  }

  /** Each +1 or -1. */
  signs(length: number): Float32Array {
    return new Float32Array(length).map(() => (this.uint32() >>> 31 ? -1 : 1));
  }
}
