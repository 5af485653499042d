// One prompt's free run in this process, as the worker would do it.

import type { Engine } from "../../engine/engine.ts";
import type { Readout } from "../../engine/prediction.ts";
import { Proposer } from "../../engine/speculative/proposer.ts";
import { type FreeStep, freeRun } from "../../engine/speculative/step.ts";
import { PromptLookup } from "../../model/drafters/lookup.ts";

export interface Workload {
  /** Without a drafter, a depth is lookup's alone. */
  readonly engine: Engine;
  readonly prompt: readonly number[];
  /** The most tokens to decode after the prefill's. */
  readonly count: number;
  readonly stopTokens: readonly number[];
}

export interface WorkloadRun {
  /** By `performance.now`. */
  readonly prefill: { readonly began: number; readonly ended: number };
  readonly rounds: readonly FreeStep[];
  /** The prefill's token, and then the rounds'. */
  readonly tokens: readonly number[];
}

export function runWorkload(
  { engine, prompt, count, stopTokens }: Workload,
  depth: number,
  readout?: Readout,
): WorkloadRun {
  const maxDepth = engine.drafter ? depth : 0;
  const proposer = new Proposer({
    depth,
    maxDepth,
    lookupDepth: depth,
    backend: engine.backend.name,
    repeatable: true,
  });
  using sequence = engine.open({ drafted: maxDepth > 0 });
  engine.reserve(sequence, prompt.length + count);
  const began = performance.now();
  const lastToken = engine.prefill(sequence, prompt, readout).token;
  const lookup = new PromptLookup([...prompt, lastToken], prompt.length);
  const prefill = { began, ended: performance.now() };
  const rounds = freeRun(engine, { sequence, lastToken, stopTokens, lookup }, count, proposer, readout);
  return { prefill, rounds, tokens: [lastToken, ...rounds.flatMap(({ tokens }) => tokens)] };
}

/** The `count` at which a run would end with its first `rounds` rounds. */
export function countOf(run: WorkloadRun, rounds: number): number {
  return run.rounds.slice(0, rounds).reduce((sum, { tokens }) => sum + tokens.length, 0);
}
