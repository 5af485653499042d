import type { Engine } from "../engine/engine.ts";
import { EngineError } from "../errors.ts";
import { Connection } from "./connection.ts";
import type { Request } from "./wire.ts";

/**
 * Runs a throw-away free run through the whole request path, so that its programs are recorded and its
 * code is compiled before a clock starts. The prompt shrinks if the KV budget cannot hold it.
 */
export function warmUp(engine: Engine, promptTokens: number, steps: number): void {
  let length = promptTokens;
  while (length > 1 && !fits(engine, length + steps)) length >>= 1;
  const seed_tokens = Array.from({ length }, (_, i) => (100 + ((i * 7919) % 20000)) % engine.geometry.vocab);
  const requests: Request[] = [
    { id: 1, kind: "free_decode_begin", seed_tokens },
    { id: 2, kind: "free_decode_run", count: steps },
  ];
  using connection = new Connection(engine, { speculative: true });
  for (const request of requests) {
    const { ok, error } = connection.reply(JSON.stringify(request));
    if (!ok) throw new EngineError("worker_failure", `The warm-up failed. ${error}`);
  }
}

function fits(engine: Engine, tokens: number): boolean {
  using sequence = engine.open();
  try {
    engine.reserve(sequence, tokens);
    return true;
  } catch (error) {
    if (error instanceof EngineError && error.code === "context_too_large") return false;
    throw error;
  }
}
