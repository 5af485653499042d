// What a speculative step costs. That depends on the engine alone, whereas acceptance depends on the text.

import type { Engine } from "../engine/engine.ts";
import { Proposer } from "../engine/speculative/proposer.ts";
import { freeRun } from "../engine/speculative/step.ts";
import { median, type SpeedOptions, seededPrompts, timed } from "./speed.ts";

const DEPTHS = [1, 2, 3, 5, 7, 11, 15, 16];
const ROUNDS_A_RUN = 6;

export interface DraftSpeed {
  readonly prefillMilliseconds: number;
  readonly rounds: readonly {
    readonly depth: number;
    /** With half of the drafts kept, and so replayed. */
    readonly milliseconds: number;
    /** The same time, in plain decode steps. */
    readonly steps: number;
    /** The share of drafts that must be accepted for the step to pay. */
    readonly breakEven: number;
  }[];
  /** The time is for one token. */
  readonly adaptive: { readonly meanDepth: number; readonly milliseconds: number };
}

/** Undefined without a drafter, or for several streams. `step` is the time of a plain decode step. */
export function measureDrafts(engine: Engine, options: SpeedOptions, step: number): DraftSpeed | undefined {
  if (!engine.drafter || options.streams > 1) return undefined;
  const { maxDepth } = engine.drafter;
  const { vocab, maxPositions } = engine.config;
  const roundsEach = 1 + ROUNDS_A_RUN * options.runs;
  // These runs add more tokens than `steps`, so a prompt that nearly fills the context is shortened.
  const added = Math.max(2 * options.steps, roundsEach * DEPTHS.length * (maxDepth + 1));
  const [prompt] = seededPrompts(vocab, Math.max(1, Math.min(options.promptTokens, maxPositions - added)));
  const prefills: number[] = [];
  const begin = () => {
    const sequence = engine.open({ drafted: true });
    const [milliseconds, { token }] = timed(() => engine.prefill(sequence, prompt));
    prefills.push(milliseconds);
    return { sequence, lastToken: token };
  };

  const timeRounds = (): DraftSpeed["rounds"] => {
    const stream = begin();
    using sequence = stream.sequence;
    return DEPTHS.filter((depth) => depth <= maxDepth).map((depth) => {
      const times = Array.from({ length: roundsEach }, () => {
        const [milliseconds] = timed(() =>
          engine.decode([{ sequence, tokens: [stream.lastToken], draft: depth }]),
        );
        sequence.truncate(sequence.length - Math.ceil(depth / 2));
        return milliseconds;
      });
      const milliseconds = median(times.slice(1));
      return {
        depth,
        milliseconds,
        steps: milliseconds / step,
        breakEven: (milliseconds / step - 1) / depth,
      };
    });
  };
  const rounds = timeRounds();

  const stream = begin();
  using _sequence = stream.sequence;
  const proposer = new Proposer({ depth: "auto", maxDepth });
  freeRun(engine, stream, options.steps, proposer);
  const [total, run] = timed(() => freeRun(engine, stream, options.steps, proposer));
  const meanDepth = run.reduce((sum, { drafts }) => sum + drafts.length, 0) / run.length;
  return {
    prefillMilliseconds: Math.min(...prefills),
    rounds,
    adaptive: { meanDepth, milliseconds: total / options.steps },
  };
}
