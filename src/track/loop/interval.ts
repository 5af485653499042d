// The Hodges-Lehmann estimate of a ratio, with the exact interval of Wilcoxon's signed-rank test. It assumes no
// distribution, and one disturbed pair hardly moves it.

import { median } from "../../eval/speed.ts";

/** Three gains are shown, so an unchanged tree shows a false one in at most 3 comparisons of 100. */
export const CONFIDENCE = 0.99;
/** With fewer pairs, even all of them falling one way is likelier than 1 in 100. */
export const MIN_PAIRS = 8;

export interface Interval {
  readonly estimate: number;
  readonly low: number;
  readonly high: number;
}

/** The greatest sum of signed ranks that is too small to be chance. */
function criticalSum(count: number): number {
  let chances = [1];
  for (let rank = 1; rank <= count; rank++) {
    const before = chances;
    chances = Array.from(
      { length: before.length + rank },
      (_, sum) => ((before[sum] ?? 0) + (before[sum - rank] ?? 0)) / 2,
    );
  }
  let tail = 0;
  return (
    chances.findIndex((chance) => {
      tail += chance;
      return tail > (1 - CONFIDENCE) / 2;
    }) - 1
  );
}

/** Of MIN_PAIRS or more independent ratios. */
export function intervalOf(ratios: readonly number[]): Interval {
  const means = ratios.flatMap((a, i) => ratios.slice(i).map((b) => Math.sqrt(a * b))).sort((a, b) => a - b);
  const cut = criticalSum(ratios.length);
  return { estimate: median(means), low: means[cut], high: means[means.length - 1 - cut] };
}

export function verdictOf({ low, high }: Interval): "faster" | "slower" | "no change shown" {
  return low > 1 ? "faster" : high < 1 ? "slower" : "no change shown";
}
