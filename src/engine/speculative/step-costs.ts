import { RollingMinimum } from "../rolling-minimum.ts";

/**
 * What one more row costs, in plain steps, until steps have been timed. A GPU reads the weights once for all its
 * rows, where a CPU is soon bound by arithmetic.
 */
export const ROW_COST = { gpu: 0.03, cpu: 0.4 };
const DRAFTER_COST = 0.4;
/** A time is forgotten after this many steps of other kinds, so that a busy moment rules out no width for good. */
const STALE_STEPS = 512;

export interface StepKind {
  /** Drafts for each sequence. */
  readonly width: number;
  /** How many the drafter makes, or 0 if it does not run. */
  readonly depth: number;
}

const keyOf = ({ width, depth }: StepKind): string => `${width} ${depth}`;

/** What each kind of decode step costs at one batch size. Only the ratios mean anything. */
export class StepCosts {
  private readonly timed = new Map<string, { kind: StepKind; times: RollingMinimum; step: number }>();
  private steps = 0;

  constructor(
    private readonly batchSize: number,
    private readonly rowCost: number,
  ) {}

  /** A kind's first time includes recording, so it counts from the second. */
  measured(kind: StepKind): number | undefined {
    const times = this.timed.get(keyOf(kind))?.times;
    return times && times.count >= 2 ? times.value : undefined;
  }

  /** A kind that has not been timed is scaled from the nearest that has. */
  of(kind: StepKind): number {
    const measured = this.measured(kind);
    if (measured !== undefined) return measured;
    const prior = this.prior(kind);
    let [cost, nearest] = [prior, Number.POSITIVE_INFINITY];
    for (const { kind: other } of this.timed.values()) {
      const [time, distance] = [this.measured(other), Math.abs(this.prior(other) - prior)];
      if (time !== undefined && distance < nearest)
        [cost, nearest] = [(time * prior) / this.prior(other), distance];
    }
    return cost;
  }

  add(kind: StepKind, milliseconds: number): void {
    const key = keyOf(kind);
    const times = this.timed.get(key)?.times ?? new RollingMinimum();
    times.add(milliseconds);
    this.timed.set(key, { kind, times, step: ++this.steps });
    for (const [other, { step }] of this.timed) if (this.steps - step > STALE_STEPS) this.timed.delete(other);
  }

  private prior({ width, depth }: StepKind): number {
    return 1 + this.rowCost * (this.batchSize * (width + 1) - 1) + (depth > 0 ? DRAFTER_COST : 0);
  }
}
