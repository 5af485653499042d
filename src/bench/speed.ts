// What `mlxfast bench` measures.

import type { Engine } from "../engine/engine.ts";
import { round, type Stream } from "../engine/round.ts";
import type { OpTime } from "../graph/backend.ts";
import type { Op } from "../graph/ops.ts";
import { trafficOf } from "../graph/traffic.ts";
import { Random } from "../synthetic/random.ts";

export interface SpeedOptions {
  readonly promptTokens: number;
  /** Decode steps in a run. */
  readonly steps: number;
  /** Sequences that share each step. */
  readonly streams: number;
  /** Timed runs. Rates are those of the median run. */
  readonly runs: number;
}

export interface OpSpeed {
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
  if (op.kind === "product" || op.kind === "denseProduct")
    return `${op.kind} ${op.matrix.inputs} -> ${op.matrix.outputs}`;
  return op.kind === "rotate" ? `rotate ${op.x.width}` : op.kind;
}

function byName(times: readonly OpTime[], context: number, streams: number): OpSpeed[] {
  return [...Map.groupBy(times, ({ op }) => nameOf(op))]
    .map(([name, group]) => ({
      name,
      count: group.length,
      milliseconds: sum(group.map(({ milliseconds }) => milliseconds)),
      bytes: sum(group.map(({ op }) => trafficOf(op, context, streams))),
    }))
    .sort((a, b) => b.milliseconds - a.milliseconds);
}

function sum(values: readonly number[]): number {
  return values.reduce((a, b) => a + b, 0);
}

export function median(values: readonly number[]): number {
  return values.toSorted((a, b) => a - b)[Math.floor(values.length / 2)];
}

/** One run, timed on the host from tokens in to tokens out. `profiles` makes it an untimed, profiled one. */
function runOnce(engine: Engine, options: SpeedOptions, profiles?: { prefill: OpTime[]; decode: OpTime[] }) {
  using open = new DisposableStack();
  const random = new Random(1, "prompt");
  const streams: Stream[] = [];
  let prefill = 0;
  for (let i = 0; i < options.streams; i++) {
    const prompt = Array.from({ length: options.promptTokens }, () => random.below(engine.geometry.vocab));
    const sequence = open.use(engine.open());
    engine.reserve(sequence, options.promptTokens + options.steps);
    const onProfile = profiles && i === 0 ? (times: OpTime[]) => profiles.prefill.push(...times) : undefined;
    const began = performance.now();
    streams.push({ sequence, anchor: engine.prefill(sequence, prompt, { onProfile }).token });
    prefill += performance.now() - began;
  }
  if (profiles) {
    const windows = streams.map(({ sequence, anchor }) => ({ sequence, tokens: [anchor] }));
    engine.decode(windows, { onProfile: (times) => profiles.decode.push(...times) });
  }

  const turns = streams.map((stream) => ({ stream, draft: [] }));
  const began = performance.now();
  const tokens = Array.from(
    { length: profiles ? 0 : options.steps },
    () => round(engine, turns)[0].tokens[0],
  );
  return { prefill: prefill / options.streams, step: (performance.now() - began) / options.steps, tokens };
}

/** The profiled run comes first, and so also records the programs that the timed runs use. */
export function measureSpeed(engine: Engine, options: SpeedOptions): Speed {
  const profiles = { prefill: [] as OpTime[], decode: [] as OpTime[] };
  runOnce(engine, options, profiles);
  const runs = Array.from({ length: options.runs }, () => runOnce(engine, options));
  const prefill = median(runs.map((run) => run.prefill));
  const step = median(runs.map((run) => run.step));
  const { promptTokens, steps, streams } = options;
  const traffic = (times: readonly OpTime[]): number =>
    sum(times.map(({ op }) => trafficOf(op, promptTokens + steps / 2, streams)));
  return {
    prefill: {
      tokensPerSecond: (1000 * promptTokens) / prefill,
      milliseconds: prefill,
      ops: byName(profiles.prefill, promptTokens, 1),
    },
    decode: {
      tokensPerSecond: (1000 * streams) / step,
      milliseconds: step,
      ops: byName(profiles.decode, promptTokens, streams),
      weightBytes: traffic(profiles.decode.filter(({ op }) => op.kind === "product")),
      bytes: traffic(profiles.decode),
      distinctTokens: new Set(runs[0].tokens).size,
    },
  };
}
