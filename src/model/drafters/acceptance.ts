import type { DrafterMode } from "../../weights/drafters/types.ts";

/** With fewer rounds, hard text could explain it. */
const MIN_ROUNDS = 16;
/** Accepted drafts a round. Published figures for these drafters are 0.6 or more. */
const NEAR_ZERO = 0.1;

const LIKELY_CAUSE: Readonly<Record<DrafterMode, string>> = {
  mtp: "its norms are stored in the other convention (gains or offsets), or it was made for another model",
  dflash: "it was made for another model or other tap layers, or was converted through F16",
};

/** A wrong drafter still gives the right text, only slower, so this is the one sign of it. */
export function acceptanceWarning(mode: DrafterMode, rounds: number, accepted: number): string | undefined {
  if (rounds < MIN_ROUNDS || accepted >= NEAR_ZERO * rounds) return undefined;
  return (
    `The ${mode} drafter had ${accepted} drafts accepted in ${rounds} rounds. The output is right, but slower ` +
    `than without it. Most likely ${LIKELY_CAUSE[mode]}. Try the pinned drafter.`
  );
}
