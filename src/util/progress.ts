import { constants } from "node:os";
import { setImmediate } from "node:timers/promises";
import { formatBytes } from "./files.ts";
import type { Job } from "./job.ts";

const BAR_CELLS = 24;
const REDRAW_MS = 100;
/** Work that ends sooner than this prints nothing to a log. */
const LOG_INTERVAL_MS = 2000;
export const STOP_SIGNALS = ["SIGINT", "SIGTERM", "SIGHUP"] as const;

export interface ProgressStream {
  readonly isTTY?: boolean;
  readonly columns?: number;
  write(text: string): unknown;
}

/** One line that redraws itself on a terminal, and an occasional plain line anywhere else. */
export class ProgressBar implements Disposable {
  private readonly started: number;
  private lastDrawn: number;
  private lineOpen = false;

  constructor(
    private readonly label: string,
    private readonly stream: ProgressStream = process.stderr,
    private readonly now: () => number = () => performance.now(),
  ) {
    this.started = now();
    this.lastDrawn = this.started;
  }

  update(done: number, total: number): void {
    const { stream } = this;
    const now = this.now();
    const due = now - this.lastDrawn >= (stream.isTTY ? REDRAW_MS : LOG_INTERVAL_MS);
    if (!due && !(stream.isTTY && done === total)) return;
    this.lastDrawn = now;

    const share = total > 0 ? done / total : 1;
    const rate = Math.round((1000 * done) / Math.max(now - this.started, 1));
    const figures = `${Math.floor(100 * share)}%  ${formatBytes(done)} of ${formatBytes(total)}  ${formatBytes(rate)}/s`;
    if (!stream.isTTY) {
      stream.write(`${this.label}  ${figures}\n`);
      return;
    }
    const bar = "#".repeat(Math.floor(BAR_CELLS * share)).padEnd(BAR_CELLS, "-");
    // A line that wraps could not be redrawn.
    stream.write(`\r${`${this.label} [${bar}] ${figures}`.slice(0, (stream.columns || 80) - 1)}\x1b[K`);
    this.lineOpen = true;
  }

  [Symbol.dispose](): void {
    if (this.lineOpen) this.stream.write("\n");
    this.lineOpen = false;
  }
}

/** Runs a job behind a progress bar. On Ctrl-C the job removes its partial output and the process ends. */
export async function runWithProgress<Result>(label: string, job: Job<Result>): Promise<Result> {
  using bar = new ProgressBar(label);
  const stop = (signal: (typeof STOP_SIGNALS)[number]): void => {
    job.return(undefined as never);
    bar[Symbol.dispose]();
    process.stderr.write(`${label} was interrupted, and nothing was changed.\n`);
    process.exit(128 + constants.signals[signal]);
  };
  for (const signal of STOP_SIGNALS) process.on(signal, stop);
  try {
    for (let step = job.next(); ; step = job.next()) {
      if (step.done) return step.value;
      bar.update(step.value.done, step.value.total);
      // Signals are delivered only between turns of the event loop.
      await setImmediate();
    }
  } finally {
    for (const signal of STOP_SIGNALS) process.off(signal, stop);
  }
}
