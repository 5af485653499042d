// Throw-away work, so that programs are recorded and code is compiled before a clock starts.

import type { Engine } from "../../engine/engine.ts";
import { fixedDepth } from "../../engine/speculative/proposer.ts";
import { speculativeStep } from "../../engine/speculative/step.ts";
import { PromptLookup } from "../../model/drafters/lookup.ts";
import { EngineError } from "../../util/errors.ts";
import { Connection } from "./connection.ts";
import { type Drafting, specOf } from "./spec.ts";
import type { Request } from "./wire.ts";

/** A whole round, the drafter alone, and the target alone. */
const PROGRAMS_A_DEPTH = 3;
const OTHER_PROGRAMS = 48;
/** Enough for the JavaScript engine to optimise what they run. */
const LOOKUP_ROUNDS = 600;

/** It shrinks if the context or the KV budget cannot hold it and `extra` more tokens. */
function promptOf(engine: Engine, tokens: number, extra: number): number[] {
  using sequence = engine.open();
  const length = Math.max(1, Math.min(tokens, engine.room(sequence) - extra));
  return Array.from({ length }, (_, i) => (100 + ((i * 7919) % 20000)) % engine.config.vocab);
}

function runThrough(engine: Engine, seed_tokens: number[], count: number, drafting?: Drafting): void {
  const requests: Request[] = [
    { id: 1, kind: "free_decode_begin", seed_tokens, spec: specOf(drafting) },
    { id: 2, kind: "free_decode_run", count },
  ];
  using connection = new Connection(engine, { speculative: true });
  for (const request of requests) {
    const { ok, error } = connection.reply(JSON.stringify(request));
    if (!ok) throw new EngineError("worker_failure", `The warm-up failed. ${error}`);
  }
}

/** A free run through the whole request path, and a drafted one if there is a drafter. */
export function warmUp(engine: Engine, promptTokens: number, steps: number): void {
  const seed = promptOf(engine, promptTokens, steps);
  runThrough(engine, seed, steps);
  if (engine.drafter) runThrough(engine, seed, steps, { mode: engine.drafter.mode, depth: 1 });
}

/** Warms the JIT for the host's work in rounds that lookup drafts. Cold, that work takes a twentieth of a GPU's round. */
function warmLookup(engine: Engine, depth: number): void {
  const repeating = (from: number, length: number): number[] =>
    Array.from({ length }, (_, i) => (from + i) % 97);
  const [lookup, proposer] = [new PromptLookup(repeating(0, 200)), fixedDepth(depth, engine.backend.name)];
  for (let round = 0; round < LOOKUP_ROUNDS; round++) {
    proposer.propose([lookup], (wanted) => wanted);
    const drafts = repeating(lookup.length, depth);
    proposer.learn([{ drafts, accepted: depth }], 0);
    lookup.append(repeating(lookup.length, depth + 1));
  }
}

/** Records the programs for a round of every width, and runs each. Only a request says which depth will be timed. */
export function warmDepths(engine: Engine): void {
  if (!engine.drafter) return;
  const { maxDepth } = engine.drafter;
  warmLookup(engine, maxDepth);
  engine.keepPrograms(PROGRAMS_A_DEPTH * maxDepth + OTHER_PROGRAMS);
  engine.prepare([{ phase: "decode", predicted: "all", streams: 1, rows: 1, followed: true }]);
  for (let depth = 0; depth <= maxDepth; depth++) {
    const continued = { depth, most: depth, revise: (drafts: readonly number[]) => drafts };
    for (const draft of depth > 0 ? [depth, continued] : [0]) {
      using sequence = engine.open({ drafted: true });
      if (engine.room(sequence) < depth + 2) return;
      speculativeStep(engine, [
        { stream: { sequence, lastToken: engine.prefill(sequence, [0]).token }, draft },
      ]);
    }
  }
}
