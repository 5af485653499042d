// Plans which weights each matmul's blocks bring into the L2 cache. cuda/matmul/decode_prefetch.cuh says why.
// The figures are rough fits to an H100. A wrong one costs time and nothing else.

import type { Op } from "../../graph/ops.ts";
import type { Gpu } from "./matmuls.ts";

/** Of memory's peak rate. Any faster, and loads begin to queue. */
const PACE = 0.78;
/** Past this many of its own bytes a matmul runs at memory's speed, and would overtake the prefetch. */
const MAX_OWN_BYTES = 64e6;

/** A matmul, and the ops that its blocks wait for: those since the matmul of its kind before it. */
export interface Job<Matmul extends Op> {
  readonly op: Matmul;
  readonly between: readonly Op[];
}

export function jobsOf<Matmul extends Op>(
  ops: readonly Op[],
  isMatmul: (op: Op) => op is Matmul,
): Job<Matmul>[] {
  let after = 0;
  return ops.flatMap((op, i) => {
    if (!isMatmul(op)) return [];
    const between = ops.slice(after, i);
    after = i + 1;
    return [{ op, between }];
  });
}

/** A matmul, as far as the plan needs it. */
export interface Demand {
  readonly passes: number;
  readonly bytes: number;
  /** Those that its ring asks for as soon as a block starts. */
  readonly earlyBytes: number;
  /** From a block's start to its end. */
  readonly microseconds: number;
  /** The least and the most bytes of the next matmul that it asks for. */
  readonly lead: readonly [number, number];
}

export interface Prefetch {
  /** 0 where nothing is prefetched. */
  readonly nanosecondsPerByte: number;
  /** Nanoseconds before the first request, while memory serves the ring. */
  readonly prefetchDelay: number;
  /** Fractions of its own weights, and of the next matmul's. */
  readonly prefetchFrom: number;
  readonly prefetchTo: number;
  readonly prefetchNext: number;
}

/** The microseconds that a matmul's blocks wait for the ops since the matmul before it. */
export function waitFor(between: readonly Op[], rows: number): number {
  const waits: Partial<Record<Op["kind"], number>> = {
    attention: 8 + rows / 2,
    windowAttention: 8.5,
    deltaNet: 2.5 + rows / 3,
    normProject: 0,
  };
  return between.reduce((sum, { kind }) => sum + (waits[kind] ?? 1.7), 0);
}

/** Follows the lead that memory has over the matmuls, which grows while blocks wait and shrinks while they work. */
export function planPrefetch(demands: readonly Demand[], { hopper, peakBytesPerSecond }: Gpu): Prefetch[] {
  const nanosecondsPerByte = hopper && peakBytesPerSecond ? 1e9 / (PACE * peakBytesPerSecond) : 0;
  let lead = 0;
  return demands.map((demand, i) => {
    const { bytes, earlyBytes, microseconds } = demand;
    const start = Math.max(lead, earlyBytes);
    const prefetchDelay = Math.round((start - lead) * nanosecondsPerByte);
    const delivered = (PACE * peakBytesPerSecond * microseconds) / 1e6;
    const nextBytes = demands[i + 1]?.bytes ?? 0;
    const [least, most] = demand.lead;
    lead = Math.min(nextBytes, most, Math.max(least, lead + delivered - bytes));
    return {
      // Only one pass's blocks would prefetch, and they would then end long after the others.
      nanosecondsPerByte: demand.passes > 1 ? 0 : nanosecondsPerByte,
      prefetchDelay,
      prefetchFrom: Math.min(1, start / bytes),
      prefetchTo: Math.min(1, MAX_OWN_BYTES / bytes),
      prefetchNext: lead && lead / nextBytes,
    };
  });
}
