// Speculative decoding (Leviathan et al., 2023), with a draft accepted only where it equals the sampled token.

import { NO_GUESS, type PromptLookup } from "../../model/drafters/lookup.ts";
import type { Engine } from "../engine.ts";
import type { Prediction, Readout } from "../passes.ts";
import type { Sequence } from "../sequence.ts";
import type { Acceptance, DraftCount } from "./adaptive-depth.ts";
import { type Attribution, type Drafts, fixedDepth, type Proposer } from "./proposer.ts";

/** A sequence that is generating. */
export interface Stream {
  readonly sequence: Sequence;
  /** The last token emitted, which the model has not read yet. */
  anchor: number;
  /** Emitting one of these ends a round, and a free run. */
  readonly stopTokens?: readonly number[];
  /** Holds all its tokens so far, if a free run is to draft from them. */
  readonly lookup?: PromptLookup;
}

export interface Turn {
  readonly stream: Stream;
  readonly draft: Drafts;
  /** The most tokens to emit, at least 1. */
  readonly limit?: number;
}

export interface Verified {
  readonly drafts: readonly number[];
  /** After the last token and after each draft. */
  readonly predictions: readonly Prediction[];
}

export interface Round extends Verified, Acceptance {
  /** The accepted drafts, then the model's own next token. */
  readonly tokens: readonly number[];
}

export interface FreeRound extends Round, Attribution {}

/** One forward over every stream's last token and drafts. Each result must go to `accept` before the next. */
export function verify(engine: Engine, turns: readonly Turn[], readout?: Readout): Verified[] {
  const given = turns.map(({ stream: { sequence, anchor }, draft }) =>
    typeof draft === "object" && "revise" in draft
      ? draft.revise(engine.draft(sequence, anchor, draft.depth, readout))
      : draft,
  );
  const windows = turns.map(({ stream: { sequence, anchor } }, i) => {
    const draft = given[i];
    return typeof draft === "number"
      ? { sequence, tokens: [anchor], draft }
      : { sequence, tokens: [anchor, ...draft], tentative: draft.length };
  });
  return engine.decode(windows, readout).map((predictions, i) => {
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
export function round(engine: Engine, turns: readonly Turn[], readout?: Readout): Round[] {
  return verify(engine, turns, readout).map((verified, i) => {
    const { stream, limit } = turns[i];
    const tokens: number[] = [];
    const accepted = accept(stream.sequence, verified, (token) => {
      stream.anchor = token;
      return tokens.push(token) !== limit && !stream.stopTokens?.includes(token);
    });
    return { ...verified, tokens, accepted };
  });
}

/** The rounds that emit a stream's next `count` tokens, or fewer if a stop token comes first. */
export function freeRun(
  engine: Engine,
  stream: Stream,
  count: number,
  proposer: Proposer = fixedDepth(0),
  readout?: Readout,
): FreeRound[] {
  const { sequence, lookup } = stream;
  engine.reserve(sequence, count);
  const rounds: FreeRound[] = [];
  for (let left = count; left > 0; ) {
    // A round near the end keeps its depth and is cut, since another depth is another program to record.
    const room = left === 1 ? 0 : engine.room(sequence) - 1;
    const proposable = lookup ?? { length: sequence.length, mayCopy: false, guess: () => NO_GUESS };
    const [draft] = proposer.propose([proposable], (depth) => Math.min(depth, room));
    const began = performance.now();
    const [result] = round(engine, [{ stream, draft, limit: left }], readout);
    const [sources] = proposer.learn([result], performance.now() - began);
    lookup?.append(result.tokens);
    rounds.push({ ...result, ...sources });
    left -= result.tokens.length;
    if (stream.stopTokens?.includes(stream.anchor)) break;
  }
  return rounds;
}

/** How one source of drafts did over a run. */
export function totalOf(
  rounds: readonly Attribution[],
  source: keyof Attribution,
): DraftCount & { readonly rounds: number } {
  const counts = rounds.map((round) => round[source]).filter(({ proposed }) => proposed > 0);
  return {
    rounds: counts.length,
    proposed: counts.reduce((sum, { proposed }) => sum + proposed, 0),
    accepted: counts.reduce((sum, { accepted }) => sum + accepted, 0),
  };
}
