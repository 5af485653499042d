// Estimates the 27B model's speed on three Macs from the launches of its real programs and their kernels' counts.

import { type Launch, type Lowered, roundUp } from "../../src/backends/launch.ts";
import { SIZES } from "../../src/backends/metal/layout.ts";
import { type Choice, defaultChoice, tilingOf } from "../../src/backends/metal/variants.ts";
import type { Op } from "../../src/graph/ops.ts";
import type { Precision } from "../../src/graph/tensor.ts";
import { trafficOf } from "../../src/graph/traffic.ts";
import { MODEL_CONFIGS } from "../../src/synthetic/sizes.ts";
import { dryEngine, tokens } from "../metal-emulator/dry-run.ts";
import type { Counts } from "./listing.ts";
import { tripWork } from "./rules.ts";

/** Each is assumed, and for a second. */
interface Chip {
  readonly bytes: number;
  /** Cores, times 128 lanes, times the clock. A SIMD-group matrix's multiply-add takes one of these. */
  readonly instructions: number;
  /** In F16. int8 has twice the rate. */
  readonly tensorMultiplyAdds?: number;
}

const CHIPS: Readonly<Record<string, Chip>> = {
  "M1 Pro": { bytes: 170e9, instructions: 2.65e12 },
  "M4 Max, 32 cores": { bytes: 360e9, instructions: 6.47e12 },
  "M5 Max": { bytes: 560e9, instructions: 8.3e12, tensorMultiplyAdds: 29e12 },
};
const DISPATCH_SECONDS = 3e-6;

/** The track's prompt, the middle of its answer, and a round at depth 15. */
const [PROMPT, CONTEXT, ROUND] = [512, 576, 16];

/** On the track's public golden, prompt lookup fills every round: see tests/engine/proposer. */
const TRACK = { tokens: 128, rounds: 8 };

const MAIN_LOOP_KERNEL = /^(matmul|tensor|dense|(attention|window)_(alone|split|packed|prefill))/;

/** With the rows that pad a tile. A prompt's rows see half of it on average. */
function multiplyAddsOf(op: Op, choice: Choice): number {
  switch (op.kind) {
    case "matmul":
      return roundUp(op.x.rows, tilingOf(choice, op.x).rows) * op.matrix.inputs * op.matrix.outputs;
    case "denseMatmul":
      return op.x.rows * op.matrix.inputs * op.matrix.outputs;
    case "attention":
    case "windowAttention": {
      const { heads, kvHeads, headDim } = op.weights;
      const queries = kvHeads * roundUp((op.qkv.rows * heads) / kvHeads, SIZES.TILE);
      return queries * (op.step.phase === "prefill" ? PROMPT / 2 : CONTEXT) * 2 * headDim;
    }
    default:
      return 0;
  }
}

/** The lane instructions and the tensor units' F16 multiply-adds of one launch. */
function workOf(
  op: Op,
  { kernel, grid, threads = 1 }: Launch,
  counts: Counts,
  choice: Choice,
): [number, number] {
  const { loop } = counts;
  const trip = tripWork(kernel, counts);
  const lanes = grid.reduce((all: number, side = 1) => all * side, threads);
  if (loop && trip && MAIN_LOOP_KERNEL.test(kernel)) {
    const multiplyAdds = multiplyAddsOf(op, choice);
    // A decode matmul's loop is short enough for the code around it to matter.
    const once = op.kind === "matmul" && op.x.phase === "decode" ? outsideLoop(counts) : 0;
    const beside = (multiplyAdds * loop.instructions) / trip + lanes * once;
    if (kernel.startsWith("tensor_")) return [beside, multiplyAdds / (kernel.includes("int8") ? 2 : 1)];
    return [beside + (loop.matrixSteps > 0 ? multiplyAdds : 0), 0];
  }
  if (!loop || op.kind !== "deltaNet" || !/^delta_(net|chunks)/.test(kernel))
    return [lanes * counts.instructions, 0];
  // A round first replays the drafts that the one before kept.
  const steps = op.step.phase === "decode" ? 2 * op.out.rows - 1 : op.out.rows;
  const trips = kernel === "delta_chunks" ? steps / SIZES.DELTA_CHUNK : steps;
  return [lanes * (outsideLoop(counts) + trips * (loop.instructions + SIZES.TILE * loop.matrixSteps)), 0];
}

function outsideLoop({ instructions, loop }: Counts): number {
  return instructions - (loop ? loop.instructions + loop.matrixSteps : 0);
}

/** The seconds that an op keeps each part of the GPU busy. */
interface Cost {
  readonly kind: Op["kind"];
  readonly memory: number;
  readonly lanes: number;
  readonly tensorUnits: number;
  readonly dispatches: number;
}

function costOf(
  { op, launches }: Lowered,
  kernels: ReadonlyMap<string, Counts>,
  chip: Chip,
  choice: Choice,
): Cost {
  const work = launches.map((launch) => {
    const counts = kernels.get(launch.kernel);
    if (!counts) throw new Error(`The estimate needs the counts of ${launch.kernel}.`);
    return workOf(op, launch, counts, choice);
  });
  return {
    kind: op.kind,
    memory: trafficOf(op, CONTEXT) / chip.bytes,
    lanes: total(work, ([instructions]) => instructions) / chip.instructions,
    tensorUnits: total(work, ([, multiplyAdds]) => multiplyAdds) / (chip.tensorMultiplyAdds ?? 1),
    dispatches: launches.length * DISPATCH_SECONDS,
  };
}

function total<T>(items: readonly T[], part: (item: T) => number): number {
  return items.reduce((sum, item) => sum + part(item), 0);
}

/** If memory, the lanes and the tensor units overlap wholly within each op, and if they never do. */
function secondsOf(pass: readonly Cost[]): number[] {
  return [
    total(
      pass,
      ({ memory, lanes, tensorUnits, dispatches }) => Math.max(memory, lanes, tensorUnits) + dispatches,
    ),
    total(pass, ({ memory, lanes, tensorUnits, dispatches }) => memory + lanes + tensorUnits + dispatches),
  ];
}

type Passes = Record<"prefill" | "decode" | "lookup" | "drafted", Cost[]>;

/** The drafter is DFlash 2: at `exact` in BF16, as the worker has it, and at `fast` in 4 bits. */
function passesOf(chip: Chip, precision: Precision, kernels: ReadonlyMap<string, Counts>): Passes {
  const choice = defaultChoice(chip.tensorMultiplyAdds !== undefined, precision);
  const drafting = { mode: "dflash", depth: ROUND - 1, bits: precision === "fast" ? 4 : undefined } as const;
  using dry = dryEngine(MODEL_CONFIGS["27b"], 2 * PROMPT, drafting, { choice });
  const { engine, lowered } = dry;
  using plain = engine.open({ drafted: false });
  using drafted = engine.open({ drafted: true });
  const recorded = (work: () => unknown): Cost[] => {
    lowered.length = 0;
    work();
    return lowered.map((entry) => costOf(entry, kernels, chip, choice));
  };
  const prefill = recorded(() => engine.prefill(plain, tokens(PROMPT)));
  engine.prefill(drafted, tokens(PROMPT));
  // The drafter takes in the prompt during its first round, which is not the one to time.
  engine.decode([{ sequence: drafted, tokens: tokens(1), draft: 2 }]);
  return {
    prefill,
    decode: recorded(() => engine.decode([{ sequence: plain, tokens: tokens(1) }])),
    drafted: recorded(() => engine.decode([{ sequence: drafted, tokens: tokens(1), draft: ROUND - 1 }])),
    lookup: recorded(() =>
      engine.decode([{ sequence: drafted, tokens: tokens(ROUND), tentative: ROUND - 1 }]),
    ),
  };
}

function column({ exact, fast }: Record<Precision, Passes>): Record<string, string> {
  const range = (values: number[]): string => values.map((value) => value.toFixed(0)).join(" to ");
  const rate = (count: number, pass: Cost[]): string =>
    range(
      secondsOf(pass)
        .map((time) => count / time)
        .reverse(),
    );
  const milliseconds = (pass: Cost[]): string => range(secondsOf(pass).map((time) => 1000 * time));
  return {
    "Decode, tok/s": rate(1, exact.decode),
    "16-row round that lookup fills, ms": milliseconds(exact.lookup),
    "The same at `fast`, ms": milliseconds(fast.lookup),
    "The track's text, tok/s": rate(TRACK.tokens / TRACK.rounds, exact.lookup),
    "The track's text at `fast`, tok/s": rate(TRACK.tokens / TRACK.rounds, fast.lookup),
    "16-row round with DFlash 2 in BF16, ms": milliseconds(exact.drafted),
    "The same in 4 bits at `fast`, ms": milliseconds(fast.drafted),
    "Prefill, tok/s": rate(PROMPT, exact.prefill),
    "Prefill at `fast`, tok/s": rate(PROMPT, fast.prefill),
  };
}

function table(head: readonly string[], rows: readonly (readonly string[])[]): string {
  return [head, head.map(() => "---"), ...rows].map((cells) => `| ${cells.join(" | ")} |`).join("\n");
}

function breakdown(title: string, pass: readonly Cost[]): string {
  const parts = ["memory", "lanes", "tensorUnits", "dispatches"] as const;
  const kinds = [...Map.groupBy(pass, ({ kind }) => kind), ["all", pass] as const];
  const rows = kinds.map(([kind, costs]) => {
    const seconds = [...parts.map((part) => total(costs, (cost) => cost[part])), ...secondsOf(costs)];
    return [kind, ...seconds.map((time) => (1000 * time).toFixed(1))];
  });
  return table([title, "Memory", "Lanes", "Tensor units", "Dispatches", "Least", "Most"], rows);
}

/** Markdown tables: the estimates, and what the last chip's rounds are made of. */
export function estimates(kernels: ReadonlyMap<string, Counts>): string {
  const chips = Object.values(CHIPS).map((chip) => ({
    exact: passesOf(chip, "exact", kernels),
    fast: passesOf(chip, "fast", kernels),
  }));
  const columns = chips.map(column);
  const rows = Object.keys(columns[0]).map((name) => [name, ...columns.map((cells) => cells[name])]);
  const { exact, fast } = chips[chips.length - 1];
  return [
    table(["Estimate", ...Object.keys(CHIPS)], rows),
    breakdown("M5 Max, lookup, ms", exact.lookup),
    breakdown("M5 Max, lookup at `fast`, ms", fast.lookup),
    breakdown("M5 Max, DFlash 2 in BF16, ms", exact.drafted),
  ].join("\n\n");
}
