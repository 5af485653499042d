// The untimed checks of a golden. Each is one phase on the worker.

import type { AnchorGate, FreeRunGate, GoldenCase } from "../golden.ts";
import type { Client, ReplyWith } from "./client.ts";

/** Logits this close are tied. */
const TIE = 1e-6;
/** The share of a case's predictions that may be unaccepted. */
const CASE_TOLERANCE_PERCENT = 10;

export interface Mismatch {
  /** The case or gate, or the part of the timed window. */
  readonly name: string;
  readonly step: number;
  readonly expected: number;
  readonly actual: number;
}

export interface GateResult {
  readonly passed: boolean;
  readonly checkedSteps: number;
  /** A case can pass with a few. */
  readonly mismatches: readonly Mismatch[];
}

type Trace = ReplyWith<"token" | "top_logits">;

/** A token's rank from 1 and its distance from the top. A badly ordered list places no token. */
export function standing(
  { token: best, top_logits: top }: Trace,
  token: number,
  vocab: number,
): { rank: number; distance: number } | undefined {
  const sorted = top.slice(1).every((entry, i) => {
    const above = top[i];
    return above.logit > entry.logit || (above.logit === entry.logit && above.token < entry.token);
  });
  const ids = new Set(top.map((entry) => entry.token).filter((id) => id >= 0 && id < vocab));
  const index = top.findIndex((entry) => entry.token === token);
  if (!sorted || ids.size < top.length || top[0].token !== best || index < 0) return undefined;
  return { rank: index + 1, distance: top[0].logit - top[index].logit };
}

function isOrTies(trace: Trace, token: number, vocab: number): boolean {
  return (
    trace.token === token || (standing(trace, token, vocab)?.distance ?? Number.POSITIVE_INFINITY) <= TIE
  );
}

/** Where `actual` first differs from the start of `expected`. */
export function firstMismatch(
  name: string,
  expected: readonly number[],
  actual: readonly number[],
): Mismatch | undefined {
  const step = actual.findIndex((token, i) => token !== expected[i]);
  return step < 0 ? undefined : { name, step, expected: expected[step], actual: actual[step] };
}

/** Teacher forcing: each step is fed the golden's token, whatever the worker predicted. */
export async function checkCase(
  client: Client,
  { name, prompt_tokens, expected_tokens }: GoldenCase,
  steps: number,
  vocab: number,
): Promise<GateResult> {
  const mismatches: Mismatch[] = [];
  for (const [step, expected] of expected_tokens.slice(0, steps).entries()) {
    const trace = await client.ask(
      step === 0
        ? { kind: "correctness_begin", prompt_tokens }
        : { kind: "correctness_step", token: expected_tokens[step - 1] },
      "token",
      "top_logits",
    );
    if (!isOrTies(trace, expected, vocab)) mismatches.push({ name, step, expected, actual: trace.token });
  }
  await client.closePhase(steps);
  return {
    passed: 100 * mismatches.length <= CASE_TOLERANCE_PERCENT * steps,
    checkedSteps: steps,
    mismatches,
  };
}

export async function checkAnchor(client: Client, anchor: AnchorGate, vocab: number): Promise<GateResult> {
  const { name, context_tokens: prompt_tokens, expected_token: expected, accepted_tokens = [] } = anchor;
  const { max_expected_rank = 0, max_top_logit_delta = TIE } = anchor;
  const trace = await client.ask({ kind: "correctness_begin", prompt_tokens }, "token", "top_logits");
  await client.closePhase(1);
  const place = standing(trace, expected, vocab);
  const passed =
    [expected, ...accepted_tokens].some((token) => isOrTies(trace, token, vocab)) ||
    (place !== undefined && place.rank <= max_expected_rank && place.distance <= max_top_logit_delta);
  return {
    passed,
    checkedSteps: 1,
    mismatches: passed ? [] : [{ name, step: 0, expected, actual: trace.token }],
  };
}

export async function checkFreeRun(client: Client, gate: FreeRunGate): Promise<GateResult> {
  const { name, prompt_tokens, expected_tokens, exact_prefix_tokens = expected_tokens.length } = gate;
  const tokens = await client.generate(prompt_tokens, expected_tokens.length);
  await client.closePhase(0);
  const mismatch = firstMismatch(name, expected_tokens, tokens.slice(0, exact_prefix_tokens));
  return { passed: !mismatch, checkedSteps: exact_prefix_tokens, mismatches: mismatch ? [mismatch] : [] };
}
