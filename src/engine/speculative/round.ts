import type { Engine } from "../engine.ts";
import type { Prediction, Readout } from "../passes.ts";
import type { Sequence } from "../sequence.ts";
import { type DraftPolicy, NO_DRAFTS } from "./policies.ts";

/** A sequence that is generating. */
export interface Stream {
  readonly sequence: Sequence;
  /** The last token emitted, which the model has not read yet. */
  anchor: number;
  /** Emitting one of these ends a round, and a free run. */
  readonly stopTokens?: readonly number[];
}

/** Guesses at the tokens after the anchor, or how many the engine's drafter is to make. Plain decoding is 0. */
export type Drafts = readonly number[] | number;

export interface Turn {
  readonly stream: Stream;
  readonly draft: Drafts;
  /** The most tokens to emit, at least 1. */
  readonly limit?: number;
}

export interface Round {
  /** The drafts that the model agreed with, then its own next token. */
  readonly tokens: readonly number[];
  readonly drafts: readonly number[];
  /** One less than `tokens` has, also when a stop token or the limit cut the round short. */
  readonly accepted: number;
  /** After the anchor and after each draft, those that were not kept included. */
  readonly predictions: readonly Prediction[];
}

/** One round for each stream, all in one pass: draft, verify, and keep what the model itself would emit. */
export function round(engine: Engine, turns: readonly Turn[], readout?: Readout): Round[] {
  const predictions = engine.decode(
    turns.map(({ stream: { sequence, anchor }, draft }) =>
      typeof draft === "number"
        ? { sequence, tokens: [anchor], draft }
        : { sequence, tokens: [anchor, ...draft], tentative: draft.length },
    ),
    readout,
  );
  return turns.map(({ stream, draft, limit }, i) => {
    const drafts =
      typeof draft === "number" ? predictions[i].slice(1).map(({ input }) => input as number) : draft;
    const chosen = predictions[i].map(({ token }) => token);
    const accepted = chosen.findIndex(
      (token, row) => token !== drafts[row] || row + 1 === limit || stream.stopTokens?.includes(token),
    );
    stream.sequence.truncate(stream.sequence.length - (drafts.length - accepted));
    stream.anchor = chosen[accepted];
    return { tokens: chosen.slice(0, accepted + 1), drafts, accepted, predictions: predictions[i] };
  });
}

/** The rounds that emit a stream's next `count` tokens, or fewer if a stop token comes first. */
export function freeRun(
  engine: Engine,
  stream: Stream,
  count: number,
  policy: DraftPolicy = NO_DRAFTS,
): Round[] {
  engine.reserve(stream.sequence, count);
  const rounds: Round[] = [];
  for (let left = count; left > 0; ) {
    // A round near the end keeps its depth and is cut, since another depth is another program to record.
    const draft = policy.next(left === 1 ? 0 : engine.room(stream.sequence) - 1);
    const began = performance.now();
    const [result] = round(engine, [{ stream, draft, limit: left }]);
    policy.learn(result, performance.now() - began);
    rounds.push(result);
    left -= result.tokens.length;
    if (stream.stopTokens?.includes(stream.anchor)) break;
  }
  return rounds;
}
