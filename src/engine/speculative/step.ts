// Speculative decoding (Leviathan et al., 2023), with a draft accepted only where it equals the sampled token.

import { NO_GUESS, type PromptLookup } from "../../model/drafters/lookup.ts";
import type { Engine } from "../engine.ts";
import type { Pending, Prediction, Readout } from "../prediction.ts";
import type { Sequence } from "../sequence.ts";
import type { Acceptance, DraftCount } from "./adaptive-depth.ts";
import { type Attribution, type Drafts, fixedDepth, type Proposer, widthOf } from "./proposer.ts";

/** A sequence that is generating. */
export interface Generation {
  readonly sequence: Sequence;
  /** The last token emitted, which the model has not computed yet. */
  lastToken: number;
  /** Emitting one of these ends a step, and a free run. */
  readonly stopTokens?: readonly number[];
  /** Holds all its tokens so far, if a free run is to draft from them. */
  readonly lookup?: PromptLookup;
}

export interface StepInput {
  readonly stream: Generation;
  readonly draft: Drafts;
  /** See `BatchEntry`. */
  readonly ahead?: boolean;
  /** The most tokens to emit, at least 1. */
  readonly limit?: number;
}

export interface Verified {
  readonly drafts: readonly number[];
  /** After the last token and after each draft. */
  readonly predictions: readonly Prediction[];
}

export interface StepResult extends Verified, Acceptance {
  /** The accepted drafts, then the model's own next token. */
  readonly tokens: readonly number[];
}

export interface FreeStep extends StepResult, Attribution {
  /** By `performance.now`. */
  readonly began: number;
  readonly ended: number;
}

/** Queues one forward over every stream's last token and drafts. Each result must go to `accept` before the next. */
export function verify(engine: Engine, inputs: readonly StepInput[], readout?: Readout): Pending<Verified[]> {
  const given = inputs.map(({ stream: { sequence, lastToken }, draft }) =>
    typeof draft === "object" && "revise" in draft
      ? draft.revise(engine.draft(sequence, lastToken, draft.depth, readout))
      : draft,
  );
  const entries = inputs.map(({ stream: { sequence, lastToken }, ahead }, i) => {
    const draft = given[i];
    return typeof draft === "number"
      ? { sequence, tokens: [lastToken], draft, ahead }
      : { sequence, tokens: [lastToken, ...draft], tentative: draft.length };
  });
  const pending = engine.submitDecode(entries, readout);
  return () =>
    pending().map((predictions, i) => {
      const draft = given[i];
      const drafts =
        typeof draft === "number" ? predictions.slice(1).map(({ input }) => input as number) : draft;
      return { drafts, predictions };
    });
}

/**
 * Emits the model's tokens for as long as the drafts foresaw them and `emit` returns true, and takes the other
 * drafts back. It returns how many were accepted, which is one fewer than were emitted.
 */
export function accept(
  sequence: Sequence,
  { drafts, predictions }: Verified,
  emit: (token: number, row: number) => boolean,
): number {
  const accepted = predictions.findIndex(({ token }, row) => !emit(token, row) || token !== drafts[row]);
  sequence.truncate(sequence.length - (drafts.length - accepted));
  return accepted;
}

/** `verify` and `accept`, for streams that take whatever the model chooses. */
export function speculativeStep(
  engine: Engine,
  inputs: readonly StepInput[],
  readout?: Readout,
): StepResult[] {
  return verify(engine, inputs, readout)().map((verified, i) => {
    const { stream, limit } = inputs[i];
    const tokens: number[] = [];
    const accepted = accept(stream.sequence, verified, (token) => {
      stream.lastToken = token;
      return tokens.push(token) !== limit && !stream.stopTokens?.includes(token);
    });
    return { ...verified, tokens, accepted };
  });
}

/** The steps that emit a stream's next `count` tokens, or fewer if a stop token comes first. */
export function freeRun(
  engine: Engine,
  stream: Generation,
  count: number,
  proposer: Proposer = fixedDepth(0),
  readout?: Readout,
): FreeStep[] {
  const { sequence, lookup } = stream;
  engine.reserve(sequence, count);
  const steps: FreeStep[] = [];
  for (let left = count; left > 0; ) {
    const began = performance.now();
    // A step near the end keeps its depth and is cut, since another depth is another program to record.
    const room = left === 1 ? 0 : engine.room(sequence) - 1;
    const proposable = lookup ?? { length: sequence.length, mayCopy: false, guess: () => NO_GUESS };
    const [draft] = proposer.propose([proposable], (depth) => Math.min(depth, room));
    // No draft is queued that the run might end without using.
    const ahead = proposer.draftsAhead((rows) => rows <= room && widthOf(draft) + 2 < left);
    const [result] = speculativeStep(engine, [{ stream, draft, ahead, limit: left }], readout);
    const [sources] = proposer.learn([result], performance.now() - began);
    lookup?.append(result.tokens);
    steps.push({ ...result, ...sources, began, ended: performance.now() });
    left -= result.tokens.length;
    if (stream.stopTokens?.includes(stream.lastToken)) break;
  }
  return steps;
}

/** How one source of drafts did over a run. */
export function totalOf(
  steps: readonly Attribution[],
  source: keyof Attribution,
): DraftCount & { readonly steps: number } {
  const counts = steps.map((step) => step[source]).filter(({ proposed }) => proposed > 0);
  return {
    steps: counts.length,
    proposed: counts.reduce((sum, { proposed }) => sum + proposed, 0),
    accepted: counts.reduce((sum, { accepted }) => sum + accepted, 0),
  };
}
