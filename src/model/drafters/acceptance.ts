import type { DrafterMode } from "../../weights/drafters/types.ts";

/** Over fewer speculative steps than this, hard text could explain a low acceptance. */
const MIN_ROUNDS = 16;
/** Accepted drafts for each step. Published figures for these drafters are 0.6 or more. */
const NEAR_ZERO = 0.1;

const LIKELY_CAUSE: Readonly<Record<DrafterMode, string>> = {
  mtp: "its norms are stored in the other convention (gains or offsets), or it was made for another model",
  dflash: "it was made for another model or other tap layers, or was converted through F16",
};

/** Such as "61% of 200 drafts accepted, and 90% of 45 from lookup". The totals include lookup's. */
export function describeAcceptance(
  counts: Readonly<Record<"drafted" | "accepted" | "lookupDrafted" | "lookupAccepted", number>>,
): string {
  const { drafted, accepted, lookupDrafted, lookupAccepted } = counts;
  const share = (part: number, whole: number): string => `${Math.round((100 * part) / whole)}% of ${whole}`;
  if (drafted === 0) return "no drafts";
  const lookup = share(lookupAccepted, lookupDrafted);
  if (drafted === lookupDrafted) return `${lookup} drafts accepted, all from lookup`;
  const drafter = `${share(accepted - lookupAccepted, drafted - lookupDrafted)} drafts accepted`;
  return lookupDrafted > 0 ? `${drafter}, and ${lookup} from lookup` : drafter;
}

/** A wrong drafter still gives the right text, only slower, so this is the one sign of it. */
export function acceptanceWarning(mode: DrafterMode, rounds: number, accepted: number): string | undefined {
  if (rounds < MIN_ROUNDS || accepted >= NEAR_ZERO * rounds) return undefined;
  return (
    `The ${mode} drafter had ${accepted} drafts accepted in ${rounds} rounds. The output is right, but slower ` +
    `than without it. Most likely ${LIKELY_CAUSE[mode]}. Try the pinned drafter.`
  );
}
