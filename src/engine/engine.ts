import type { Geometry, Pack } from "../checkpoint/types.ts";
import { EngineError } from "../errors.ts";
import type { Backend } from "../graph/backend.ts";
import { CONV_TAPS, DELTA_HEAD, journalWidth, MAX_TOP_K, type RecurrentState } from "../graph/ops.ts";
import { MAX_DECODE_ROWS } from "../graph/tensor.ts";
import { loadWeights } from "../model/weights.ts";
import { KvPool } from "./kv-pool.ts";
import { Passes, type Predicted, type Prediction, type Readout } from "./passes.ts";
import { Sequence } from "./sequence.ts";

export const DEFAULT_CONTEXT = 4096;
export const DEFAULT_KV_BYTES = 8 * 2 ** 30;

export interface EngineOptions {
  /** Sequences that can be open at once. Each holds a recurrent state. The default is 1. */
  readonly slots?: number;
  /** Tokens of KV cache allocated at the start. It grows when more are needed. */
  readonly context?: number;
  /** The most that the KV cache may grow to. */
  readonly kvBytes?: number;
  /** The most tokens of one window that can be taken back. The default is 0. */
  readonly maxTentative?: number;
}

/** Tokens to append to a sequence in one decode pass. */
export interface Window {
  readonly sequence: Sequence;
  readonly tokens: readonly number[];
  /** How many of the last tokens `Sequence.truncate` may take back, until the next pass. */
  readonly tentative?: number;
}

function refuse(message: string): never {
  throw new EngineError("bad_request", message);
}

/**
 * The model on a device, with room for some sequences. Its memory lasts as long as the back end. A refused
 * call changes no sequence; after a `device_failure`, the sequences of that call must be disposed.
 */
export class Engine {
  readonly geometry: Geometry;
  private readonly sequences: (Sequence | undefined)[];
  private readonly maxTentative: number;
  private readonly kv: KvPool;
  private readonly passes: Passes;

  constructor(
    readonly backend: Backend,
    pack: Pack,
    {
      slots = 1,
      context = DEFAULT_CONTEXT,
      kvBytes = DEFAULT_KV_BYTES,
      maxTentative = 0,
    }: EngineOptions = {},
  ) {
    const { geometry } = pack;
    this.geometry = geometry;
    this.sequences = Array.from({ length: slots }, () => undefined);
    this.maxTentative = maxTentative;
    const weights = loadWeights(backend, pack);
    const journalRows = CONV_TAPS - 1 + maxTentative;
    const recurrent = geometry.layers.map((kind): RecurrentState | undefined => {
      if (kind !== "linear_attention") return undefined;
      return {
        matrices: backend.allocate(4 * slots * geometry.deltaNet.valueHeads * DELTA_HEAD ** 2),
        journal: backend.allocate(4 * slots * 2 * journalRows * journalWidth(geometry.deltaNet)),
        journalRows,
      };
    });
    this.kv = new KvPool(backend, geometry, { slots, context, budgetBytes: kvBytes }, () =>
      this.passes.forget(),
    );
    this.passes = new Passes(backend, weights, {
      recurrent: (layer) => recurrent[layer] as RecurrentState,
      cache: (layer) => this.kv.cache(layer),
    });
  }

  /** An empty sequence. Nothing of the slot's earlier sequences affects it. */
  open(): Sequence {
    const slot = this.sequences.indexOf(undefined);
    if (slot < 0) refuse(`All ${this.sequences.length} sequence slots are in use. Close a sequence first.`);
    const sequence = new Sequence(slot, () => {
      this.kv.release(slot);
      this.sequences[slot] = undefined;
    });
    this.sequences[slot] = sequence;
    return sequence;
  }

  /** Makes room for `count` more tokens, or refuses before anything is computed. */
  reserve(sequence: Sequence, count: number): void {
    if (this.sequences[sequence.slot] !== sequence) refuse("The sequence is closed. Open a new one.");
    const total = sequence.length + count;
    if (total > this.geometry.maxPositions) {
      throw new EngineError(
        "context_too_large",
        `${total} tokens are more than the model's context of ${this.geometry.maxPositions}. Send fewer.`,
      );
    }
    this.kv.reserve(sequence.slot, total);
  }

  /** Reads a prompt, and predicts the token after it. */
  prefill(sequence: Sequence, tokens: readonly number[], readout: Readout = {}): Prediction {
    return this.prefillChunks(sequence, tokens, "last", readout)[0];
  }

  /** Reads a prompt, and predicts the token after each of its positions. */
  score(sequence: Sequence, tokens: readonly number[], readout: Readout = {}): Prediction[] {
    return this.prefillChunks(sequence, tokens, "all", readout);
  }

  /**
   * One pass over the weights for all the windows: a prediction after each token of each. A prediction is
   * the same to the bit however tokens are divided among windows and passes.
   */
  decode(windows: readonly Window[], readout: Readout = {}): Prediction[][] {
    const rows = windows.reduce((sum, { tokens }) => sum + tokens.length, 0);
    if (rows < 1 || rows > MAX_DECODE_ROWS)
      refuse(`A pass takes 1 to ${MAX_DECODE_ROWS} tokens, not ${rows}.`);
    if (new Set(windows.map(({ sequence }) => sequence)).size < windows.length) {
      refuse("A pass takes one window from each sequence.");
    }
    for (const { sequence, tokens, tentative = 0 } of windows) {
      const most = Math.min(this.maxTentative, tokens.length);
      if (!Number.isInteger(tentative) || tentative < 0 || tentative > most) {
        refuse(`This window can have 0 to ${most} tentative tokens, not ${tentative}.`);
      }
      this.admit(sequence, tokens, readout);
    }
    const segments = windows.map(({ sequence, tokens, tentative }) =>
      sequence.segment(tokens, tentative ?? 0),
    );
    const predictions = this.passes.run("decode", segments, "all", readout);
    return windows.map(({ sequence, tokens }, i) => {
      sequence.advance(segments[i]);
      return predictions.splice(0, tokens.length);
    });
  }

  private prefillChunks(
    sequence: Sequence,
    tokens: readonly number[],
    predicted: Predicted,
    readout: Readout,
  ): Prediction[] {
    this.admit(sequence, tokens, readout);
    const { prefillRows } = this.backend;
    const predictions: Prediction[] = [];
    for (let done = 0; done < tokens.length; ) {
      const chunk = tokens.slice(done, done + prefillRows - (sequence.length % prefillRows));
      done += chunk.length;
      const segment = sequence.segment(chunk, 0);
      const wanted = predicted === "last" && done < tokens.length ? "none" : predicted;
      predictions.push(...this.passes.run("prefill", [segment], wanted, readout));
      sequence.advance(segment);
    }
    return predictions;
  }

  private admit(sequence: Sequence, tokens: readonly number[], { topK = 1 }: Readout): void {
    const { vocab } = this.geometry;
    if (tokens.length === 0) refuse("There are no tokens to read. Send at least one.");
    const bad = tokens.findIndex((token) => !Number.isInteger(token) || token < 0 || token >= vocab);
    if (bad >= 0)
      refuse(`Token ${tokens[bad]} at position ${bad} is outside the vocabulary, 0 to ${vocab - 1}.`);
    const mostK = Math.min(MAX_TOP_K, vocab);
    if (!Number.isInteger(topK) || topK < 1 || topK > mostK) refuse(`Top-k is 1 to ${mostK}, not ${topK}.`);
    this.reserve(sequence, tokens.length);
  }
}
