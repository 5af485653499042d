// The two ways to bring up a leg of a paired run.

import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import type { Environment } from "../../util/environment.ts";
import { visibleEntries } from "../../util/files.ts";
import { scratchFolder } from "../../util/scratch.ts";
import { gpuLockPath } from "../gpu-lock.ts";
import { violation } from "../judge/client.ts";
import {
  startWorker,
  type Transport,
  WORKER_PATH,
  type WorkerLaunch,
  workerEnvironment,
} from "../judge/worker-process.ts";
import { beforeInterrupt, startKeeper } from "../processes.ts";
import { countSetting } from "../settings.ts";
import { readLines } from "../worker/lines.ts";
import type { Drafting } from "../worker/spec.ts";
import type { Leg } from "./paired.ts";
import {
  defaultSocket,
  HEALTH_TIMEOUT_SECONDS,
  logTail,
  signalGroup,
  startResident,
} from "./resident-process.ts";

export const RESIDENT_SCRIPT = "tools/resident-up.sh";
const OWN_LOG = ".build/resident/leg.log";
const MAX_ANSWER_BYTES = 4096;

/** Boots with the script $0, prints the status and the socket, and stops that resident when its input ends. */
const BOOT_THEN_STOP = `
  trap : INT TERM HUP PIPE
  answer=$1; shift
  "$0" --boot "$@" --socket-out "$answer" </dev/null >&2
  status=$?
  socket=$(head -n 1 "$answer" 2>/dev/null)
  printf '%s %s\\n' "$status" "$socket" 2>/dev/null
  [ -n "$socket" ] || exit
  read -r _
  exec "$0" --stop --socket "$socket" >&2`;

/** Takes over `owner`, which ends the resident. */
function attachTo(socket: string, launch: WorkerLaunch, owner: AsyncDisposableStack): Transport {
  const { send, receive } = owner.use(
    startWorker({ ...launch, env: { ...launch.env, BENCH_WORKER_RESIDENT_SOCKET: socket } }),
  );
  const running = owner.move();
  return { send, receive, [Symbol.asyncDispose]: () => running.disposeAsync() };
}

/** Runs the given worker and weights. A drafter that the environment names is loaded on every leg. */
export function ownLeg(launch: WorkerLaunch): Leg {
  const { engine, weights, env } = launch;
  const timeoutSeconds = countSetting(env, "RESIDENT_UP_HEALTH_TIMEOUT_S", HEALTH_TIMEOUT_SECONDS);
  return async () => {
    const socket = defaultSocket(env);
    await using owner = new AsyncDisposableStack();
    owner.use(
      await startResident({
        ...{ engine: [engine].flat(), weights, socket, timeoutSeconds },
        log: OWN_LOG,
        env: workerEnvironment(env),
      }),
    );
    return attachTo(socket, launch, owner);
  };
}

/** Has a tree boot its own worker, weights and drafter, as benchd does. The GPU lock must be held. */
export function treeLeg(
  tree: string,
  drafting: Drafting | undefined,
  { env, log }: Pick<WorkerLaunch, "env" | "log">,
): Leg {
  const script = resolve(tree, RESIDENT_SCRIPT);
  const spec = ["--spec", drafting?.mode ?? "serial", "--draft-len", `${drafting?.depth ?? 0}`];
  const place = { cwd: tree, env: { ...env, RESIDENT_UP_LOCK_PATH: resolve(gpuLockPath(env)) } };
  return async () => {
    using scratch = scratchFolder(tmpdir());
    await using owner = new AsyncDisposableStack();
    let booting = true;
    const stop = async (): Promise<void> => {
      if (booting) signalGroup(keeper.pid, "SIGTERM");
      await keeper.stdin.end();
      await keeper.exited;
    };
    owner.use(beforeInterrupt(() => stop().finally(() => scratch[Symbol.dispose]())));
    const keeper = startKeeper(BOOT_THEN_STOP, [script, join(scratch.path, "socket"), ...spec], place);
    owner.defer(stop);
    const { value: answer } = await readLines(keeper.stdout, MAX_ANSWER_BYTES).next();
    booting = false;
    const [, status, socket] = /^(\d+) (.*)$/.exec(String(answer)) ?? [];
    if (status !== "0")
      violation(`${script} --boot exited with status ${status}. See its messages on stderr.`);
    if (!socket) violation(`${script} --boot wrote no socket path to its --socket-out file.`);
    const launch = { engine: resolve(tree, WORKER_PATH), weights: resolve(tree, "weights"), env, log };
    return attachTo(socket, launch, owner);
  };
}

/**
 * A ranked job may not write to the reference tree, so unless a folder is named, both legs keep their state in a
 * temporary one. The end of each log in it is shown if `run` does not pass.
 */
export async function withResidentLogs(
  env: Environment,
  say: (line: string) => void,
  run: (env: Environment) => Promise<boolean>,
): Promise<boolean> {
  if (env.RESIDENT_UP_LOG_DIR) return run(env);
  using scratch = scratchFolder(tmpdir());
  const passed = await run({ ...env, RESIDENT_UP_LOG_DIR: scratch.path });
  const logs = passed ? [] : visibleEntries(scratch.path).filter((name) => name.endsWith(".log"));
  for (const name of logs) say(logTail(join(scratch.path, name)));
  return passed;
}
