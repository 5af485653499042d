// Whether a matmul of many rows looks its sums up in tables (cpu/matmul/matmul_tables.c), and how it is then divided.

import { ternaryBytes } from "../../graph/traffic.ts";
import { Random } from "../../util/random.ts";
import { GROUP } from "../../weights/types.ts";
import { ceilDiv, roundUp, type Shape } from "../launch.ts";
import type { NativeDevice } from "../library.ts";
import { CPU_CONSTANTS } from "./constants.ts";

const { PANEL, ROW_TILE, TABLE_PLANES, TABLE_OUTPUTS, TABLE_SCRATCH } = CPU_CONSTANTS;

/** The variants that have `matmul_tables`. */
export const TABLE_VARIANTS = ["avx512vnni", "avx2", "portable"];
/** The most bands of rows that share one reading of the weights. */
const MAX_BANDS = 8;
/** Costs, in the time that one output takes for one band. */
const [READING_AN_OUTPUT, TABULATING_A_BAND] = [0.2, 120];
/** The matmul that is timed. It takes about a millisecond. */
const TRIAL = { bands: 2, inputs: 2048, outputs: 2048, runs: 3 };

function costOf(outputs: number, bands: number): number {
  return outputs * (bands + READING_AN_OUTPUT) + bands * TABULATING_A_BAND;
}

function scratchBytes(outputs: number, rows: number): number {
  return TABLE_SCRATCH + 4 * outputs * rows;
}

/** A band of tables costs the same however few rows it has, so one that is at most half full is multiplied instead. */
export function rowsForTables(rows: number, planes: number): number {
  const height = TABLE_PLANES / planes;
  return rows % height <= height / 2 ? rows - (rows % height) : rows;
}

/**
 * The quickest way to divide a matmul among tasks that each build their own tables, if any beats multiplying, which
 * takes `gain` times as long as looking up. Dividing the outputs repeats the tables, and dividing the rows repeats the
 * reading of the weights.
 */
export function tableShape(
  outputs: number,
  rows: number,
  planes: number,
  threads: number,
  gain: number,
): Shape | undefined {
  const bands = ceilDiv(rows * planes, TABLE_PLANES);
  let best: Shape | undefined;
  let least = (gain * outputs * rows * planes) / TABLE_PLANES / threads;
  for (let down = ceilDiv(bands, MAX_BANDS); down <= bands; down++) {
    const across = Math.floor(roundUp(ceilDiv(outputs, TABLE_OUTPUTS) * down, threads) / down);
    const [width, height] = [roundUp(ceilDiv(outputs, across), ROW_TILE), ceilDiv(bands, down)];
    const cost = ceilDiv(across * down, threads) * costOf(width, height);
    if (cost >= least) continue;
    least = cost;
    best = { grid: [across, down], sharedBytes: scratchBytes(width, (height * TABLE_PLANES) / planes) };
  }
  return best;
}

/** Times one task of each kernel. Which is faster depends on the processor's caches, not on its instruction set. */
function measureGain(native: NativeDevice): number {
  const { bands, inputs, outputs, runs } = TRIAL;
  const rows = bands * TABLE_PLANES;
  using owner = new DisposableStack();
  const buffer = (bytes: number): { handle: bigint; offset: number } => ({
    handle: owner.adopt(native.createBuffer(bytes), (handle) => native.destroyBuffer(handle)),
    offset: 0,
  });
  const weightBytes = ternaryBytes(outputs, inputs);
  const [x, weights, out] = [rows * (inputs + (8 * inputs) / GROUP), weightBytes, 4 * rows * outputs].map(
    buffer,
  );
  // Codes must be random, or every lookup would find the same line. None is 3, which also keeps the scales finite.
  native.write(weights, new Random(1).fillTrits(new Uint32Array(weightBytes / 4)));
  const task = (kernel: string, width: number) => ({
    kernel,
    grid: [1] as const,
    sharedBytes: scratchBytes(width, rows),
    bindings: [x, weights, out, out],
    scalars: [rows, inputs, width, 0, 0, rows],
  });
  const program = owner.adopt(
    native.createProgram([task("matmul_prefill_fast", PANEL), task("matmul_tables_fast", outputs)]),
    (handle) => native.destroyProgram(handle),
  );
  const times = Array.from({ length: runs }, () => native.profile(program, 2));
  const [multiplying, lookingUp] = [0, 1].map((i) => Math.min(...times.map((each) => each[i])));
  return multiplying / (PANEL * bands) / (lookingUp / costOf(outputs, bands));
}

const gains = new Map<string, number>();

/** The `gain` of `tableShape` on this processor, which is measured once for each variant. */
export function tableGainOf(native: NativeDevice, variant: string): number {
  const gain = gains.get(variant) ?? measureGain(native);
  gains.set(variant, gain);
  return gain;
}
