// A run in the Trace Event Format, which Perfetto and chrome://tracing open.

import type { ProgramRun } from "../../engine/prediction.ts";
import type { FreeStep } from "../../engine/speculative/step.ts";
import { countOf, runWorkload, type Workload, type WorkloadRun } from "./workload.ts";

export const TRACE_VERSION = 1;
/** Every round of a kind has the same dispatches, and the 27B model's have 600 each. */
const PROFILED_ROUNDS = 16;

const [TIMED, PROFILED] = [1, 2];
const [ROUNDS, HOST, DEVICE] = [1, 2, 3];

export interface TraceEvent {
  readonly name: string;
  /** A span, an instant, or the name of a process or thread. */
  readonly ph: "X" | "i" | "M";
  readonly cat?: "round" | "rejection" | "host" | "program" | "dispatch";
  readonly pid: number;
  readonly tid: number;
  /** Whole microseconds where spans must nest, so that rounding cannot make them overlap. */
  readonly ts?: number;
  readonly dur?: number;
  readonly args?: Readonly<Record<string, unknown>>;
}

interface Observed extends WorkloadRun {
  readonly programs: readonly ProgramRun[];
}

type Decode = (tokens: readonly number[]) => string;

function observe(workload: Workload, depth: number, profiled: boolean): Observed {
  const programs: ProgramRun[] = [];
  const readout = {
    onProgram: (run: ProgramRun) => void programs.push(run),
    onProfile: profiled ? () => {} : undefined,
  };
  return { ...runWorkload(workload, depth, readout), programs };
}

function sourceOf({ drafter, lookup }: FreeStep): string {
  return (
    [drafter.proposed > 0 && "drafter", lookup.proposed > 0 && "lookup"].filter(Boolean).join(" and ") ||
    "plain"
  );
}

function* eventsOf(pid: number, title: string, run: Observed, decode: Decode): Generator<TraceEvent> {
  const { prefill, rounds, programs } = run;
  const at = (time: number): number => Math.round(1000 * (time - prefill.began));
  const span = (
    tid: number,
    cat: TraceEvent["cat"],
    name: string,
    began: number,
    ended: number,
  ): TraceEvent => ({
    ...{ name, ph: "X", cat, pid, tid },
    ...{ ts: at(began), dur: at(ended) - at(began) },
  });
  yield { name: "process_name", ph: "M", pid, tid: 0, args: { name: title } };
  for (const [name, tid] of Object.entries({ Rounds: ROUNDS, Host: HOST, Device: DEVICE }))
    yield { name: "thread_name", ph: "M", pid, tid, args: { name } };

  yield span(ROUNDS, "round", "prefill", prefill.began, prefill.ended);
  let emitted = 1;
  for (const round of rounds) {
    const { began, ended, drafts, accepted, tokens, drafter, lookup } = round;
    const name = drafts.length > 0 ? `${sourceOf(round)}: ${accepted} of ${drafts.length}` : "plain";
    yield {
      ...span(ROUNDS, "round", name, began, ended),
      args: { text: decode(tokens), drafts: decode(drafts), drafter, lookup },
    };
    emitted += tokens.length;
    // A round that is cut by the end of the run, or a plain one, has rejected nothing.
    if (accepted === drafts.length || drafts[accepted] === tokens[accepted]) continue;
    const [guessed, chosen] = [drafts, tokens].map((list) => JSON.stringify(decode([list[accepted]])));
    yield {
      ...{
        name: `rejected ${guessed} for ${chosen}`,
        ph: "i",
        cat: "rejection",
        pid,
        tid: HOST,
        ts: at(ended),
      },
      args: { token: emitted - 1, source: accepted < drafter.proposed ? "drafter" : "lookup" },
    };
  }

  let idleSince = prefill.began;
  for (const { name, began, ended, ops = [] } of programs) {
    yield span(HOST, "host", "host", idleSince, began);
    yield span(DEVICE, "program", name, began, ended);
    idleSince = ended;
    // The device gives each dispatch's length but not its start, so they are laid end to end.
    let nanoseconds = 1000 * at(began);
    for (const { op, dispatches = [] } of ops) {
      for (const { kernel, milliseconds } of dispatches) {
        const length = Math.floor(1e6 * milliseconds);
        const times = { ts: nanoseconds / 1000, dur: length / 1000 };
        yield {
          name: kernel,
          ph: "X",
          cat: "dispatch",
          pid,
          tid: DEVICE + 1,
          ...times,
          args: { op: op.kind },
        };
        nanoseconds += length + 1;
      }
    }
  }
}

/** Three runs, which take the same rounds: one to warm up, one at full speed, and the start of one dispatch by dispatch. */
export function trace(workload: Workload, depth: number, decode: Decode): TraceEvent[] {
  runWorkload(workload, depth);
  const timed = observe(workload, depth, false);
  const count = countOf(timed, PROFILED_ROUNDS);
  const profiled = observe({ ...workload, count }, depth, true);
  return [
    ...eventsOf(TIMED, "At full speed", timed, decode),
    ...eventsOf(PROFILED, "One dispatch at a time", profiled, decode),
    { name: "thread_name", ph: "M", pid: PROFILED, tid: DEVICE + 1, args: { name: "Dispatches" } },
  ];
}

export function summarizeTrace(events: readonly TraceEvent[]): string[] {
  const of = (pid: number, cat: TraceEvent["cat"]): TraceEvent[] =>
    events.filter((event) => event.pid === pid && event.cat === cat);
  const total = (spans: readonly TraceEvent[]): number =>
    spans.reduce((sum, { dur = 0 }) => sum + dur, 0) / 1000;
  const kernels = (dispatches: readonly TraceEvent[]): string =>
    [...Map.groupBy(dispatches, ({ name }) => name)]
      .sort(([, a], [, b]) => total(b) - total(a))
      .slice(0, 3)
      .map(([name, each]) => `${name} ${Math.round((100 * total(each)) / total(dispatches))}%`)
      .join(", ");
  const [prefill, ...rounds] = of(TIMED, "round");
  const [dispatches, decodeFrom] = [of(PROFILED, "dispatch"), of(PROFILED, "round")[1].ts as number];
  const { prefill: early = [], decode: late = [] } = Object.groupBy(dispatches, ({ ts = 0 }) =>
    ts < decodeFrom ? "prefill" : "decode",
  );
  const host = total(of(TIMED, "host").filter(({ ts = 0 }) => ts > (prefill.dur as number)));
  return [
    `prefill  ${total([prefill]).toFixed(1)} ms: ${kernels(early)}`,
    `decode   ${total(rounds).toFixed(1)} ms: ${kernels(late)}`,
    `rounds   ${rounds.length}, of which ${of(TIMED, "rejection").length} rejected a draft; the host took ${host.toFixed(1)} ms between programs`,
  ];
}
