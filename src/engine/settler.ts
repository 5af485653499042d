import { prefillCommit, SETTLE_PERIOD, type Settling, storedShare } from "../graph/settling.ts";
import type { Phase } from "../graph/tensor.ts";
import type { Segment } from "../model/drafters/drafter.ts";
import type { Programs } from "./programs.ts";
import type { Sequence } from "./sequence.ts";

interface Entry {
  readonly sequence: Sequence;
  readonly segment: Segment;
}

/** Chooses how far each pass settles its sequences' recurrent state. */
export class Settler {
  private widePasses = 0;

  constructor(
    private readonly settling: Settling,
    private readonly programs: Programs,
  ) {}

  /** Takes the entries of a pass that would settle every certain row, and gives those to run. */
  plan<E extends Entry>(phase: Phase, entries: readonly E[]): readonly E[] {
    if (phase === "prefill") return entries.map((entry) => ({ ...entry, segment: this.inChunks(entry) }));
    if (storedShare(this.settling, entries.length) === 1) return entries;
    // Slots take turns, so that every pass stores as many states as the next.
    const turn = this.widePasses++ % SETTLE_PERIOD;
    return entries.map((entry) => {
      const { slot, replay, tokens } = entry.segment;
      const waits = slot % SETTLE_PERIOD !== turn && replay + tokens.length < SETTLE_PERIOD;
      return waits ? { ...entry, segment: { ...entry.segment, commit: 0 - replay } } : entry;
    });
  }

  private inChunks({ sequence, segment: { tokens } }: Entry): Segment {
    if (this.settling.chunk > 1) this.settleDecoded(sequence);
    const segment = sequence.segment(tokens, 0);
    return { ...segment, commit: prefillCommit(this.settling, segment, tokens.length) };
  }

  /**
   * Chunks would replay decoded rows with their own rounding, and how many there are depends on the drafts and the
   * batch. So decoding settles them, in a pass of one row that is taken back.
   */
  private settleDecoded(sequence: Sequence): void {
    const { phase, settled, length } = sequence.progress;
    if (phase === "prefill" || settled === length) return;
    const segment = sequence.segment([0], 1);
    this.programs.submit(
      { phase, predicted: "none", observed: "never", segments: [segment], drafted: [] },
      {},
    )();
    sequence.advance(phase, segment);
    sequence.resume({ ...sequence.progress, length });
  }
}
