import type { Environment } from "../../util/environment.ts";
import { EngineError, messageOf } from "../../util/errors.ts";
import { type Line, readLines } from "../worker/lines.ts";
import { MAX_LINE_BYTES, SPECULATIVE_PROTOCOL } from "../worker/wire.ts";

/** Where every tree of the track keeps its worker. */
export const WORKER_PATH = ".build/release/bench-worker";

const KEPT_NAMES = [
  ...["HOME", "LANG", "LOGNAME", "PATH", "SHELL", "SSH_AUTH_SOCK", "TERM", "TMPDIR", "USER"],
  ...["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE", "__CF_USER_TEXT_ENCODING"],
];
const KEPT_PREFIX = /^(BENCH_WORKER|DARKBLOOM|DS4|DYLD|LC|METAL|MLX|MTL|VLLM)_/;
const MAX_LOG_LINE_BYTES = 65536;
/** How long a worker whose stdout has closed gets to exit, and its stderr to drain. */
const GRACE_MS = 2000;

/** A way to one worker. Disposing it ends the worker. */
export interface Transport extends AsyncDisposable {
  send(line: string): void;
  /** The next line of output. Throws a `worker_failure` if there will be none. */
  receive(): Promise<Line>;
}

export interface WorkerLaunch {
  /** The executable, alone or with the arguments that come before the worker's own. */
  readonly engine: string | readonly string[];
  readonly weights: string;
  /** Before benchd's filter. */
  readonly env: Environment;
  /** Hears each line of the worker's stderr, as benchd would show it. */
  log(line: string): void;
}

/** The little of an environment that benchd lets through. */
export function workerEnvironment(env: Environment): Environment {
  const kept = Object.entries(env).filter(([name]) => KEPT_NAMES.includes(name) || KEPT_PREFIX.test(name));
  return { ...Object.fromEntries(kept), MLXFAST_USE_RUNTIME_WORKER: "0" };
}

function masked(line: Line): string {
  if (typeof line !== "string") return `(a line of ${line.bytes} bytes)`;
  return /expected|actual/i.test(line) ? "token-validation-failed" : line;
}

function spawn({ engine, weights, env }: WorkerLaunch): Bun.Subprocess<"pipe", "pipe", "pipe"> {
  try {
    return Bun.spawn(
      [engine, "runtime-worker", "--weights", weights, "--speculative-protocol", SPECULATIVE_PROTOCOL].flat(),
      { env: workerEnvironment(env), stdio: ["pipe", "pipe", "pipe"] },
    );
  } catch (cause) {
    const message = `Cannot start ${[engine].flat()[0]}: ${messageOf(cause)}. Build it with \`bun run build\`.`;
    throw new EngineError("worker_failure", message, { cause });
  }
}

async function withinGrace<T>(work: Promise<T>): Promise<T | undefined> {
  const { promise: late, resolve } = Promise.withResolvers<undefined>();
  const timer = setTimeout(resolve, GRACE_MS);
  return Promise.race([work, late]).finally(() => clearTimeout(timer));
}

/** Starts a worker with benchd's arguments and environment, and ends it as benchd does, with SIGKILL. */
export function startWorker(launch: WorkerLaunch): Transport {
  const child = spawn(launch);
  const output = readLines(child.stdout, MAX_LINE_BYTES);
  const forwarding = (async () => {
    for await (const line of readLines(child.stderr, MAX_LOG_LINE_BYTES)) {
      launch.log(`mlxfast-worker: ${masked(line)}`);
    }
  })();
  return {
    send(line) {
      // A write fails only if the worker has gone, which `receive` reports.
      (async () => {
        await Promise.all([child.stdin.write(line), child.stdin.flush()]);
      })().catch(() => {});
    },
    async receive() {
      const { done, value } = await output.next();
      if (!done) return value;
      const status = await withinGrace(child.exited);
      const fate =
        status === undefined
          ? "closed its stdout"
          : child.signalCode
            ? `was ended by ${child.signalCode}`
            : `exited with status ${status}`;
      throw new EngineError("worker_failure", `The worker ${fate}. See its messages on stderr.`);
    },
    async [Symbol.asyncDispose]() {
      child.kill("SIGKILL");
      await child.exited;
      await withinGrace(forwarding);
    },
  };
}
