// What `mlxfast perplexity` measures: how well one configuration predicts a text, and its distance from another.

import type { Engine } from "../engine/engine.ts";
import { MAX_SEGMENT_ROWS } from "../graph/tensor.ts";
import { bytesOf } from "../util/files.ts";
import { type Distribution, distributionOf, divergence } from "./distribution.ts";
import { median, timed } from "./speed.ts";

/** Logits are kept for at most this many positions: 0.5 GB at the 27B model's vocabulary. */
export const KL_POSITIONS = 500;
/** The first window ends with this many plain steps, which are timed. */
const TIMED_STEPS = 24;

/** Consecutive runs of `context` tokens. A last token that would be alone is left out. */
export function windowsOf(tokens: readonly number[], context: number): number[][] {
  const count = Math.ceil((tokens.length - 1) / context);
  return Array.from({ length: count }, (_, i) => tokens.slice(i * context, (i + 1) * context));
}

/** Every token but the first of its window is predicted. */
export function scoredIn(windows: readonly (readonly number[])[]): number {
  return windows.reduce((sum, { length }) => sum + length - 1, 0);
}

export interface Quality {
  readonly perplexity: number;
  /** KL(baseline || this) in nats, over the sampled positions. */
  readonly meanKl: number;
  readonly largestKl: number;
  /** The share of all positions at which the likeliest token is the baseline's. */
  readonly topAgreement: number;
  /** Whether every logit has the baseline's bits, going by a checksum of each row. */
  readonly identical: boolean;
  /** Plain decoding, at the end of the first window. */
  readonly tokensPerSecond: number;
  readonly allocatedBytes: number;
  /** The KV cache's share of those. */
  readonly kvBytes: number;
}

interface Row extends Distribution {
  readonly likeliest: number;
  readonly actual: number;
}

/**
 * Scores the windows with decode batches, since those are what `fast` changes. A row's bits do not depend on
 * its pass, so wide passes give what generating would. `stepTimes` hears of the passes of one token.
 */
function* predictedRows(engine: Engine, windows: readonly number[][], stepTimes: number[]): Generator<Row> {
  for (const window of windows) {
    using sequence = engine.open();
    const end = window.length - 1;
    const wideEnd = window === windows[0] ? end - TIMED_STEPS : end;
    while (sequence.length < end) {
      const from = sequence.length;
      const tokens = window.slice(from, Math.max(from + 1, Math.min(from + MAX_SEGMENT_ROWS, wideEnd)));
      const [milliseconds, [predictions]] = timed(() => engine.decode([{ sequence, tokens }]));
      if (window === windows[0] && from >= wideEnd) stepTimes.push(milliseconds);
      for (const [row, { token, top }] of predictions.entries()) {
        const distribution = distributionOf(engine.logits(row), top[0].logit);
        yield { ...distribution, likeliest: token, actual: window[from + row + 1] };
      }
    }
  }
}

/** Measures engines on one text. The first is the baseline, and may be gone before the next is loaded. */
export class QualityMeter {
  readonly positions: number;
  /** Evenly spread. */
  readonly sampled: ReadonlySet<number>;
  private baseline:
    | { likeliest: Int32Array; checksums: Uint32Array; kept: Map<number, Distribution> }
    | undefined;

  constructor(
    private readonly windows: readonly number[][],
    klPositions = KL_POSITIONS,
  ) {
    this.positions = scoredIn(windows);
    const length = Math.min(klPositions, this.positions);
    this.sampled = new Set(
      Array.from({ length }, (_, i) => Math.floor(((i + 0.5) * this.positions) / length)),
    );
  }

  /** `onProgress` hears how many positions are done. */
  measure(engine: Engine, onProgress?: (done: number) => void): Quality {
    const { positions } = this;
    const own = {
      likeliest: new Int32Array(positions),
      checksums: new Uint32Array(positions),
      kept: new Map(),
    };
    const stepTimes: number[] = [];
    const divergences = [0];
    let surprise = 0;
    let position = 0;
    for (const row of predictedRows(engine, this.windows, stepTimes)) {
      surprise += row.logTotal - row.logits[row.actual];
      own.likeliest[position] = row.likeliest;
      own.checksums[position] = Bun.hash.crc32(bytesOf(row.logits));
      const wanted = this.baseline?.kept.get(position);
      if (wanted) divergences.push(divergence(wanted, row));
      if (!this.baseline && this.sampled.has(position)) own.kept.set(position, row);
      position++;
      onProgress?.(position);
    }
    this.baseline ??= own;
    const { likeliest, checksums } = this.baseline;
    return {
      perplexity: Math.exp(surprise / positions),
      meanKl: divergences.reduce((a, b) => a + b) / Math.max(this.sampled.size, 1),
      largestKl: Math.max(...divergences),
      topAgreement: own.likeliest.filter((token, i) => token === likeliest[i]).length / positions,
      identical: own.checksums.every((checksum, i) => checksum === checksums[i]),
      tokensPerSecond: 1000 / median(stepTimes),
      allocatedBytes: engine.backend.memory().allocated,
      kvBytes: engine.kv.allocatedBytes,
    };
  }
}
