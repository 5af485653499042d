// What `mlxfast bench` measures.

import type { Engine } from "../engine/engine.ts";
import { type Generation, speculativeStep } from "../engine/speculative/step.ts";
import type { OpTime } from "../graph/backend.ts";
import type { Op } from "../graph/ops.ts";
import type { Settling } from "../graph/settling.ts";
import { trafficOf } from "../graph/traffic.ts";
import { EngineError } from "../util/errors.ts";
import { Random } from "../util/random.ts";

export interface SpeedOptions {
  readonly promptTokens: number;
  /** Decode steps in a run. */
  readonly steps: number;
  /** Sequences that share each step. */
  readonly streams: number;
  /** Timed runs. Rates are those of the median run. */
  readonly runs: number;
}

interface OpSpeed {
  readonly name: string;
  readonly count: number;
  /** In all, with each launch timed alone. */
  readonly milliseconds: number;
  /** Of weights and state. */
  readonly bytes: number;
}

export interface PhaseSpeed {
  readonly tokensPerSecond: number;
  /** For a whole prompt, or for one decode step. */
  readonly milliseconds: number;
  readonly ops: readonly OpSpeed[];
}

export interface Speed {
  readonly prefill: PhaseSpeed;
  readonly decode: PhaseSpeed & {
    /** Ternary weights that one step reads. */
    readonly weightBytes: number;
    /** Those, with the F32 weights, the recurrent state and the KV cache. */
    readonly bytes: number;
    /** Among the first stream's tokens. Few would mean that the model is looping. */
    readonly distinctTokens: number;
  };
}

function nameOf(op: Op): string {
  if (op.kind === "matmul" || op.kind === "halfMatmul" || op.kind === "denseMatmul")
    return `${op.kind} ${op.matrix.inputs} -> ${op.matrix.outputs}`;
  return op.kind === "rotate" ? `rotate ${op.x.width}` : op.kind;
}

/** The ops that each launch carries out. One with no dispatches was fused into the launch before it. */
function byLaunch(times: readonly OpTime[]): OpTime[][] {
  const starts = [...times.keys()].filter((i) => i === 0 || times[i].dispatches?.length !== 0);
  return starts.map((start, i) => times.slice(start, starts[i + 1]));
}

function nameOfFused(fused: readonly OpTime[]): string {
  const matrices = fused.flatMap(({ op }) => (op.kind === "matmul" ? [op.matrix] : []));
  if (matrices.length < 2) return nameOf(fused[0].op);
  return `${matrices.length} matmuls ${matrices[0].inputs} -> ${matrices[matrices.length - 1].outputs}`;
}

function byName(times: readonly OpTime[], context: number, streams: number, settling: Settling): OpSpeed[] {
  return [...Map.groupBy(byLaunch(times), nameOfFused)]
    .map(([name, group]) => ({
      name,
      count: group.length,
      milliseconds: sum(group.flat().map(({ milliseconds }) => milliseconds)),
      bytes: sum(group.flat().map(({ op }) => trafficOf(op, context, streams, settling))),
    }))
    .sort((a, b) => b.milliseconds - a.milliseconds);
}

function sum(values: readonly number[]): number {
  return values.reduce((a, b) => a + b, 0);
}

export function median(values: readonly number[]): number {
  return values.toSorted((a, b) => a - b)[Math.floor(values.length / 2)];
}

export function timed<T>(work: () => T): [milliseconds: number, result: T] {
  const began = performance.now();
  const result = work();
  return [performance.now() - began, result];
}

/** Random prompts, the same in every run. The first does not depend on `count`. */
export function seededPrompts(vocab: number, length: number, count = 1): number[][] {
  const random = new Random(1, "prompt");
  return Array.from({ length: count }, () => Array.from({ length }, () => random.below(vocab)));
}

/** Prefills each stream's prompt, and gives the mean time. The first is profiled into `profile`, if there is one. */
function begin(engine: Engine, options: SpeedOptions, owner: DisposableStack, profile?: OpTime[]) {
  const { promptTokens, steps } = options;
  const prompts = seededPrompts(engine.config.vocab, promptTokens, options.streams);
  const [milliseconds, streams] = timed(() =>
    prompts.map((prompt, i): Generation => {
      const sequence = owner.use(engine.open());
      engine.reserve(sequence, promptTokens + steps);
      const onProfile = profile && i === 0 ? (times: OpTime[]) => profile.push(...times) : undefined;
      return { sequence, lastToken: engine.prefill(sequence, prompt, { onProfile }).token };
    }),
  );
  return { prefill: milliseconds / streams.length, turns: streams.map((stream) => ({ stream, draft: [] })) };
}

/** Times are the host's, from tokens in to tokens out. */
interface Run {
  readonly prefill: number;
  readonly step: number;
  readonly tokens: readonly number[];
}

interface Profiles {
  readonly prefill: OpTime[];
  readonly decode: OpTime[];
}

/** The profiled run comes first, and so also records the programs that the timed runs use. */
export function measureSpeed(engine: Engine, options: SpeedOptions): Speed {
  const profiles: Profiles = { prefill: [], decode: [] };
  {
    using owner = new DisposableStack();
    const { turns } = begin(engine, options, owner, profiles.prefill);
    speculativeStep(engine, turns, { onProfile: (times) => profiles.decode.push(...times) });
  }
  const runs = Array.from({ length: options.runs }, (): Run => {
    using owner = new DisposableStack();
    const { prefill, turns } = begin(engine, options, owner);
    const [total, tokens] = timed(() =>
      Array.from({ length: options.steps }, () => speculativeStep(engine, turns)[0].tokens[0]),
    );
    return { prefill, step: total / options.steps, tokens };
  });
  return speedOf(runs, profiles, options, engine.backend.settling);
}

/**
 * Prefills each prompt once, so its time includes recording programs and growing the KV cache. The first of the
 * steps is the profiled one, and the time is the median of the others.
 */
export function measureOnce(engine: Engine, options: SpeedOptions): Speed {
  using owner = new DisposableStack();
  const profiles: Profiles = { prefill: [], decode: [] };
  const { prefill, turns } = begin(engine, options, owner);
  const steps = Array.from({ length: options.steps }, (_, i) => {
    const onProfile = i === 0 ? (times: OpTime[]) => profiles.decode.push(...times) : undefined;
    return timed(() => speculativeStep(engine, turns, { onProfile })[0].tokens[0]);
  });
  const step = median(steps.slice(1).map(([milliseconds]) => milliseconds));
  return speedOf(
    [{ prefill, step, tokens: steps.map(([, token]) => token) }],
    profiles,
    options,
    engine.backend.settling,
  );
}

function speedOf(runs: readonly Run[], profiles: Profiles, options: SpeedOptions, settling: Settling): Speed {
  const prefill = median(runs.map((run) => run.prefill));
  const step = median(runs.map((run) => run.step));
  const { promptTokens, steps, streams } = options;
  const traffic = (times: readonly OpTime[]): number =>
    sum(times.map(({ op }) => trafficOf(op, promptTokens + steps / 2, streams, settling)));
  if (new Set(runs.map(({ tokens }) => tokens.join())).size > 1) {
    throw new EngineError(
      "device_failure",
      "Runs of the same prompt gave different tokens, so no speed is reported. Check the device with `mlxfast doctor`.",
    );
  }
  return {
    prefill: {
      tokensPerSecond: (1000 * promptTokens) / prefill,
      milliseconds: prefill,
      ops: byName(profiles.prefill, promptTokens, 1, settling),
    },
    decode: {
      tokensPerSecond: (1000 * streams) / step,
      milliseconds: step,
      ops: byName(profiles.decode, promptTokens, streams, settling),
      weightBytes: traffic(
        profiles.decode.filter(({ op }) => op.kind === "matmul" || op.kind === "halfMatmul"),
      ),
      bytes: traffic(profiles.decode),
      distinctTokens: new Set(runs[0].tokens).size,
    },
  };
}
