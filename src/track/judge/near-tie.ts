// The tolerance of a paired run: a candidate may leave its golden only where the reference is nearly tied.

import type { Track } from "../track.ts";
import type { Client } from "./client.ts";
import { type Mismatch, standing } from "./gates.ts";

export interface Replay {
  /** Where the stream is not the reference's argmax. */
  readonly mismatches: readonly Mismatch[];
  /** The mismatch that fails the run, and why. */
  readonly fault?: { readonly mismatch: Mismatch; readonly reason: string };
}

/** Feeds a candidate's own `stream`, its seed token first, to the reference engine. */
export async function replay(
  reference: Client,
  seed: number[],
  stream: readonly number[],
  { track, vocab }: { readonly track: Track; readonly vocab: number },
): Promise<Replay> {
  const { timed_token_near_tie_relative_gap: maxGap, timed_token_tolerance_per_thousand: perThousand } =
    track;
  const mismatches: Mismatch[] = [];
  for (const [step, actual] of stream.entries()) {
    const trace = await reference.ask(
      step === 0
        ? { kind: "correctness_begin", prompt_tokens: seed }
        : { kind: "correctness_step", token: stream[step - 1] },
      "token",
      "top_logits",
    );
    if (trace.token === actual) continue;
    const mismatch = { name: "timed stream", step, expected: trace.token, actual };
    mismatches.push(mismatch);
    // With no gap in the fixture, any other token only counts against the tolerance.
    if (maxGap === undefined) continue;
    const place = standing(trace, actual, vocab);
    const gap = (place?.distance ?? Number.NaN) / Math.max(1, Math.abs(trace.top_logits[0].logit));
    if (place?.rank === 2 && gap <= maxGap) continue;
    await reference.closePhase(step + 1);
    const why =
      place?.rank === 2
        ? `trails by a relative ${gap.toPrecision(3)}, over ${maxGap}`
        : "is not its second choice";
    const reason = `TIMED-DIVERGENCE-NOT-A-NEAR-TIE: at step ${step} the reference chooses ${trace.token}, and the candidate's ${actual} ${why}.`;
    return { mismatches, fault: { mismatch, reason } };
  }
  await reference.closePhase(stream.length);
  const most = Math.floor((perThousand * stream.length) / 1000);
  if (mismatches.length <= most) return { mismatches };
  const reason = `TIMED-DIVERGENCE-OVER-TOLERANCE: ${mismatches.length} of ${stream.length} tokens differ from the reference's, and ${most} may.`;
  return { mismatches, fault: { mismatch: mismatches[most], reason } };
}
