import { nextBank } from "../graph/step.ts";
import type { Phase } from "../graph/tensor.ts";
import { moved, type Segment } from "../model/drafters/drafter.ts";
import { EngineError } from "../util/errors.ts";
import type { ImageRows } from "./image-rows.ts";
import type { Sampler } from "./sampler.ts";

/** How far a sequence has come, which says how to read its slot's state. */
export interface Progress {
  readonly length: number;
  readonly settled: number;
  readonly bank: number;
  /** That of the last forward. */
  readonly phase: Phase;
}

/** One stream of tokens and its share of the engine's state. Disposing it frees the slot. */
export class Sequence implements Disposable {
  /** The last tokens, whose rows wait in the backlog for the drafter. */
  unobserved = 0;
  private tokens = 0;
  /** Tokens that cannot be taken back. */
  private certain = 0;
  /** Those of them that are folded into the recurrent state. All after them are journalled. */
  private settled = 0;
  private bank = 0;
  private phase: Phase = "prefill";
  private disposed = false;

  constructor(
    readonly slot: number,
    readonly drafted: boolean,
    readonly sampler: Sampler | undefined,
    readonly images: ImageRows | undefined,
    private readonly release: () => void,
  ) {}

  /** Tokens that the model has computed. */
  get length(): number {
    return this.tokens;
  }

  get progress(): Progress {
    return { length: this.tokens, settled: this.settled, bank: this.bank, phase: this.phase };
  }

  /** Notes that the slot has been given the state of a sequence that had come this far. */
  resume({ length, settled, bank, phase }: Progress): void {
    this.tokens = length;
    this.certain = length;
    this.phase = phase;
    this.settled = settled;
    this.bank = bank;
  }

  /** Takes back tentative tokens of the last forward, leaving `length`. */
  truncate(length: number): void {
    if (!Number.isInteger(length) || length < this.certain || length > this.tokens) {
      const message = `A sequence can be cut to ${this.certain} to ${this.tokens} tokens here, not ${length}.`;
      throw new EngineError("bad_request", message);
    }
    this.unobserved = Math.max(0, this.unobserved - (this.tokens - length));
    this.tokens = length;
  }

  /** Describes a forward that appends `tokens`, the last `tentative` of which may be taken back. */
  segment(tokens: readonly number[], tentative: number): Segment {
    const { slot, bank, tokens: start } = this;
    const segment = {
      slot,
      bank,
      tokens,
      start,
      replay: start - this.settled,
      commit: tokens.length - tentative,
      tentative,
    };
    return this.images ? moved({ ...segment, positionAt: this.images.positionAt }, start) : segment;
  }

  /** Notes that the forward has run. */
  advance(phase: Phase, segment: Segment): void {
    const { start, commit, tokens, tentative } = segment;
    this.tokens = start + tokens.length;
    this.certain = this.tokens - tentative;
    this.settled = start + commit;
    this.bank = nextBank(segment);
    this.phase = phase;
  }

  [Symbol.dispose](): void {
    if (!this.disposed) this.release();
    this.disposed = true;
  }
}
