// Throw-away work, so that programs are recorded and code is compiled before a clock starts.

import type { Engine } from "../../engine/engine.ts";
import { round } from "../../engine/speculative/round.ts";
import { EngineError } from "../../util/errors.ts";
import { Connection } from "./connection.ts";
import { type Drafting, specOf } from "./spec.ts";
import type { Request } from "./wire.ts";

/** It shrinks if the context or the KV budget cannot hold it and `extra` more tokens. */
function promptOf(engine: Engine, tokens: number, extra: number): number[] {
  using sequence = engine.open();
  const length = Math.max(1, Math.min(tokens, engine.room(sequence) - extra));
  return Array.from({ length }, (_, i) => (100 + ((i * 7919) % 20000)) % engine.geometry.vocab);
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

/** A round at every depth, once drafted and once looked up. Only a request says which depth will be timed. */
export function warmDepths(engine: Engine): void {
  if (!engine.drafter) return;
  for (let depth = 0; depth <= engine.drafter.maxDepth; depth++) {
    for (const draft of [depth, new Array<number>(depth).fill(0)]) {
      using sequence = engine.open({ drafted: true });
      if (engine.room(sequence) < depth + 2) return;
      round(engine, [{ stream: { sequence, anchor: engine.prefill(sequence, [0]).token }, draft }]);
    }
  }
}
