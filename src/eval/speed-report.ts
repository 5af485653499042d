import { type Layout, layoutNote } from "../engine/memory/layout.ts";
import type { PhaseSpeed, Speed, SpeedOptions } from "./speed.ts";
import type { DraftSpeed } from "./speed-drafts.ts";

/** What was measured, and on what. */
export interface Setting extends Layout {
  readonly model: string;
  readonly synthetic: boolean;
  readonly backend: string;
  readonly device: string;
  readonly precision: string;
}

/** Also the JSON form. `version` changes when a key's meaning does. */
export interface SpeedReport extends Speed, SpeedOptions, Setting {
  readonly version: 1;
  /** `prefill` and `decode` are undrafted either way. */
  readonly drafter: string;
  readonly drafts?: DraftSpeed;
  /** Whether the prompt was prefilled only once. Prefill then has no ops. */
  readonly once: boolean;
  /** Tokens that the KV cache had room for at the end. */
  readonly context: number;
  readonly loadSeconds: number;
  /** Measured in the same process, before the model was loaded. */
  readonly readBytesPerSecond: number;
  readonly memory: {
    readonly allocatedBytes: number;
    /** The KV cache's share of those. */
    readonly kvBytes: number;
    /** All that is in use on a device with its own memory, the driver's share included. */
    readonly deviceBytes?: number;
    readonly peakResidentBytes: number;
  };
}

export function gigabytes(bytes: number, digits = 2): string {
  return (bytes / 1e9).toFixed(digits);
}

export function table(rows: readonly (readonly string[])[]): string[] {
  const widths = rows[0].map((_, column) => Math.max(...rows.map((row) => row[column].length)));
  return rows.map((row) =>
    row
      .map((cell, column) => (column === 0 ? cell.padEnd(widths[0]) : cell.padStart(widths[column])))
      .join("  ")
      .trimEnd(),
  );
}

function opTable(title: string, { ops }: PhaseSpeed): string[] {
  const total = ops.reduce((sum, op) => sum + op.milliseconds, 0);
  const rows = ops.map(({ name, count, milliseconds, bytes }) => [
    name,
    String(count),
    milliseconds.toFixed(3),
    `${((100 * milliseconds) / total).toFixed(1)}%`,
    bytes > 0 && milliseconds > 0 ? gigabytes((1000 * bytes) / milliseconds, 1) : "",
  ]);
  return table([[title, "count", "ms", "share", "GB/s"], ...rows]);
}

function draftTable({ rounds, prefillMilliseconds, adaptive }: DraftSpeed, step: number): string[] {
  const rows = rounds.map(({ depth, milliseconds, steps, breakEven }) => [
    String(depth),
    milliseconds.toFixed(3),
    steps.toFixed(2),
    `${(100 * breakEven).toFixed(1)}%`,
  ]);
  return [
    ...table([["Draft depth", "ms a round", "plain steps", "break-even acceptance"], ...rows]),
    `A prompt that the drafter follows takes ${prefillMilliseconds.toFixed(1)} ms.`,
    `On this random prompt the adaptive depth averaged ${adaptive.meanDepth.toFixed(2)}, and a token took ` +
      `${(adaptive.milliseconds / step).toFixed(2)} plain steps. That says nothing about real text.`,
    "",
  ];
}

export function formatSpeedReport(report: SpeedReport): string {
  const { prefill, decode, memory, readBytesPerSecond } = report;
  const rate = (bytes: number): string => {
    const perSecond = (1000 * bytes) / decode.milliseconds;
    return `${gigabytes(perSecond, 1)} GB/s, ${((100 * perSecond) / readBytesPerSecond).toFixed(0)}% of that`;
  };
  const onDevice =
    memory.deviceBytes === undefined ? "" : `${gigabytes(memory.deviceBytes)} GB in use on the device, `;
  const facts = [
    ["Model", `${report.model}${report.synthetic ? " (synthetic weights)" : ""}`],
    [
      "Device",
      `${report.backend}, ${report.device}, ${report.precision}${layoutNote(report)}, drafter: ${report.drafter}`,
    ],
    [
      "Work",
      `${report.streams} x (${report.promptTokens} + ${report.steps} tokens), ${report.once ? "once" : `median of ${report.runs}`}`,
    ],
    ["Load", `${report.loadSeconds.toFixed(1)} s`],
    [
      "Prefill",
      `${prefill.tokensPerSecond.toFixed(1)} tok/s, ${prefill.milliseconds.toFixed(1)} ms a prompt`,
    ],
    ["Decode", `${decode.tokensPerSecond.toFixed(2)} tok/s, ${decode.milliseconds.toFixed(3)} ms a step`],
    ["Tokens", `${decode.distinctTokens} distinct in ${report.steps}`],
    ["Bandwidth", `${gigabytes(readBytesPerSecond, 1)} GB/s measured for plain reads`],
    ["  weights", rate(decode.weightBytes)],
    ["  with state", rate(decode.bytes)],
    [
      "Memory",
      `${gigabytes(memory.allocatedBytes)} GB allocated, ${onDevice}` +
        `${gigabytes(memory.peakResidentBytes)} GB peak resident`,
    ],
    ["  KV cache", `${gigabytes(memory.kvBytes)} GB for ${report.context} tokens`],
  ];
  return [
    ...facts.map(([label, text]) => `${label.padEnd(14)}${text}`),
    "",
    ...(report.drafts ? draftTable(report.drafts, decode.milliseconds) : []),
    ...opTable("Decode step", decode),
    "",
    ...(report.once ? [] : [...opTable("Prefill", prefill), ""]),
    "Ops are timed one launch at a time, so on a GPU they add up to more than a step.",
    "",
  ].join("\n");
}
