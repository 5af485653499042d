import type { Engine } from "./engine.ts";
import type { Sequence } from "./sequence.ts";

/** A sequence that is generating. */
export interface Stream {
  readonly sequence: Sequence;
  /** The last token emitted, which the model has not read yet. */
  anchor: number;
}

export interface Turn {
  readonly stream: Stream;
  /** Guesses at the tokens after the anchor. Plain decoding is the empty draft. */
  readonly draft: readonly number[];
}

/**
 * One greedy round for each stream, all in one pass. Returns what each emits: the drafts that the model
 * agrees with, then its own next token.
 */
export function round(engine: Engine, turns: readonly Turn[]): number[][] {
  const predictions = engine.decode(
    turns.map(({ stream, draft }) => ({
      sequence: stream.sequence,
      tokens: [stream.anchor, ...draft],
      tentative: draft.length,
    })),
  );
  return turns.map(({ stream, draft }, i) => {
    const chosen = predictions[i].map(({ token }) => token);
    const accepted = chosen.findIndex((token, row) => token !== draft[row]);
    stream.sequence.truncate(stream.sequence.length - (draft.length - accepted));
    stream.anchor = chosen[accepted];
    return chosen.slice(0, accepted + 1);
  });
}

/** The next `count` tokens of a stream, as the rounds that emitted them. Stop tokens do not end it. */
export function freeRun(engine: Engine, stream: Stream, count: number): number[][] {
  engine.reserve(stream.sequence, count);
  const rounds: number[][] = [];
  for (let emitted = 0; emitted < count; ) {
    const [tokens] = round(engine, [{ stream, draft: [] }]);
    rounds.push(tokens);
    emitted += tokens.length;
  }
  return rounds;
}
