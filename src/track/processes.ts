// Running other programs, and making sure that they end.

import { readFileSync } from "node:fs";
import { constants } from "node:os";
import { type Environment, environment } from "../util/environment.ts";
import { EngineError, messageOf } from "../util/errors.ts";
import { STOP_SIGNALS } from "../util/progress.ts";

export interface Place {
  readonly cwd?: string;
  readonly env?: Environment;
}

let interrupted = false;

/**
 * Runs `work` before a stop signal ends this process, unless the result has been disposed. Throws once such a
 * signal has come, so that nothing starts that would be left behind.
 */
export function beforeInterrupt(work: () => Promise<void>): Disposable {
  if (interrupted) throw new EngineError("worker_failure", "The run was interrupted.");
  const stop = (signal: (typeof STOP_SIGNALS)[number]): void => {
    interrupted = true;
    void work().finally(() => process.exit(128 + constants.signals[signal]));
  };
  return onStopSignals(stop);
}

function onStopSignals(listener: (signal: (typeof STOP_SIGNALS)[number]) => void): Disposable {
  for (const signal of STOP_SIGNALS) process.on(signal, listener);
  return {
    [Symbol.dispose]() {
      for (const signal of STOP_SIGNALS) process.off(signal, listener);
    },
  };
}

/** Runs a program on our own streams and passes stop signals on to it. Returns its status as a shell would. */
export async function runInForeground(
  command: readonly string[],
  { cwd, env = environment }: Place = {},
): Promise<number> {
  let child: Bun.Subprocess;
  // Listening starts first, since the program may prompt a signal as soon as it runs.
  using _forwarding = onStopSignals((signal) => child.kill(signal));
  try {
    child = Bun.spawn([...command], { cwd, env, stdio: ["inherit", "inherit", "inherit"] });
  } catch (cause) {
    const message = `Cannot start ${command[0]}: ${messageOf(cause)}. Check that it exists and is executable.`;
    throw new EngineError("bad_argument", message, { cause });
  }
  return await child.exited;
}

/**
 * Runs a shell script in a session of its own. Its input ends when this process closes it or dies, even of kill -9,
 * so whatever follows a `read` in it is sure to run. `words` start at $0.
 */
export function startKeeper(
  script: string,
  words: readonly string[],
  { cwd, env = environment, stderr = "inherit" }: Place & { readonly stderr?: "inherit" | "ignore" },
): Bun.Subprocess<"pipe", "pipe", "inherit" | "ignore"> {
  return Bun.spawn(["/bin/sh", "-c", script, ...words], {
    cwd,
    env,
    stdio: ["pipe", "pipe", stderr],
    detached: true,
  });
}

/** A short program's output, trimmed. Undefined if it cannot start, fails or hangs. */
export function outputOf(
  command: readonly string[],
  { cwd, env = environment }: Place = {},
): string | undefined {
  try {
    const { success, stdout } = Bun.spawnSync([...command], { cwd, env, stderr: "ignore", timeout: 30_000 });
    return success ? stdout.toString().trim() : undefined;
  } catch {
    return undefined;
  }
}

export function headCommit(tree: string): string | undefined {
  return outputOf(["git", "-C", tree, "rev-parse", "HEAD"]);
}

/** Has no arguments in it once the process has ended, even if nothing has reaped it. */
export function commandLineOf(pid: number): string {
  if (process.platform !== "linux") return outputOf(["ps", "-ww", "-o", "args=", "-p", `${pid}`]) ?? "";
  try {
    return readFileSync(`/proc/${pid}/cmdline`, "utf8").replaceAll("\0", " ");
  } catch {
    return "";
  }
}
