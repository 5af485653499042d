// The two ways to bring up a leg of a paired run.

import { existsSync, mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { gpuLockPath } from "../gpu-lock.ts";
import { violation } from "../judge/client.ts";
import {
  startWorker,
  type Transport,
  WORKER_PATH,
  type WorkerLaunch,
  workerEnvironment,
} from "../judge/worker-process.ts";
import { beforeInterrupt, runInForeground } from "../processes.ts";
import { countSetting } from "../settings.ts";
import type { Drafting } from "../worker/spec.ts";
import type { Leg } from "./paired.ts";
import { defaultSocket, HEALTH_TIMEOUT_SECONDS, startResident } from "./resident-process.ts";

export const RESIDENT_SCRIPT = "tools/resident-up.sh";
const OWN_LOG = ".build/resident/leg.log";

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
  const call = (...words: string[]): Promise<number> =>
    runInForeground([script, ...words], {
      cwd: tree,
      env: { ...env, RESIDENT_UP_LOCK_PATH: resolve(gpuLockPath(env)) },
      stdout: 2,
    });
  const spec = ["--spec", drafting?.mode ?? "serial", "--draft-len", `${drafting?.depth ?? 0}`];
  const boot = async (): Promise<string> => {
    const scratch = mkdtempSync(join(tmpdir(), "mlxfast-leg-"));
    try {
      const answer = join(scratch, "socket");
      const status = await call("--boot", ...spec, "--socket-out", answer);
      if (status !== 0)
        violation(`${script} --boot exited with status ${status}. See its messages on stderr.`);
      const [socket] = existsSync(answer) ? readFileSync(answer, "utf8").split("\n") : [];
      return socket || violation(`${script} --boot wrote no socket path to its --socket-out file.`);
    } finally {
      rmSync(scratch, { recursive: true, force: true });
    }
  };
  return async () => {
    const socket = await boot();
    let stopping: Promise<number> | undefined;
    const stop = async (): Promise<void> => {
      stopping ??= call("--stop", "--socket", socket);
      await stopping;
    };
    await using owner = new AsyncDisposableStack();
    owner.defer(stop);
    owner.use(beforeInterrupt(stop));
    // Again, so that an ordinary stop is still under the guard.
    owner.defer(stop);
    const launch = { engine: resolve(tree, WORKER_PATH), weights: resolve(tree, "weights"), env, log };
    return attachTo(socket, launch, owner);
  };
}
