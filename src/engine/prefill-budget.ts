import type { Backend } from "../graph/backend.ts";
import { RollingMinimum } from "./rolling-minimum.ts";

/** How long a chunk of prompt may take when nobody is decoding. An arrival or a cancel waits that long. */
const LONGEST_MS = 2000;
/** While others decode, a chunk may take this long, or as long as this many of their passes. */
const SHARED_MS = 64;
const SHARED_PASSES = 5;
/** After a chunk, decoding goes on for about this share of its time, and for at least one pass. */
const DECODE_SHARE = 1 / 4;
const FIRST_ROWS = 16;
const FEWEST_ROWS = 4;
/** Above this, only powers of two are used, since each size is a program to record. */
const ANY_SIZE_ROWS = 256;

export function powerOfTwoIn(count: number): number {
  return 2 ** (31 - Math.clz32(count));
}

/** Divides the device's time between reading prompts and decoding, by how long each has been taking. */
export class PrefillBudget {
  private readonly msPerRow = new RollingMinimum();
  private readonly passMs = new RollingMinimum();
  private owedMs = 0;
  private due = false;

  constructor(private readonly backend: Pick<Backend, "bucket" | "prefillRows">) {}

  get decodingIsDue(): boolean {
    return this.due;
  }

  /** How many of `wanted` tokens, from `position` on, to read in one pass. */
  chunk(position: number, wanted: number, othersDecode: boolean): number {
    const { backend } = this;
    const sharedMs = Math.max(SHARED_MS, SHARED_PASSES * (this.passMs.value ?? 0));
    const ms = othersDecode ? Math.min(sharedMs, LONGEST_MS) : LONGEST_MS;
    const affordable = this.msPerRow.value === undefined ? FIRST_ROWS : ms / this.msPerRow.value;
    const most = backend.bucket(
      powerOfTwoIn(Math.min(Math.max(affordable || 0, FEWEST_ROWS), backend.prefillRows)),
      "prefill",
    );
    const rows = Math.min(wanted, most, backend.prefillRows - (position % backend.prefillRows));
    const padded = backend.bucket(rows, "prefill");
    return padded <= ANY_SIZE_ROWS || padded === powerOfTwoIn(padded) ? rows : powerOfTwoIn(rows);
  }

  /** The usual sizes of a chunk, the largest first. */
  sizes(): number[] {
    const { backend } = this;
    const sizes = new Set<number>();
    for (let rows = backend.prefillRows; rows > 0; rows = rows > ANY_SIZE_ROWS ? rows / 2 : rows - 32)
      sizes.add(backend.bucket(rows, "prefill"));
    return [...sizes];
  }

  /** `rows` is 0 for a pass that says nothing of the speed of prefill. */
  afterChunk(rows: number, ms: number, othersDecode: boolean): void {
    if (rows > 0) this.msPerRow.add(ms / this.backend.bucket(rows, "prefill"));
    this.owedMs = DECODE_SHARE * Math.min(ms, LONGEST_MS);
    this.due = othersDecode;
  }

  afterPass(ms: number): void {
    this.passMs.add(ms);
    this.owedMs -= ms;
    this.due &&= this.owedMs > ms / 2;
  }
}
