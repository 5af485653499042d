// Starts and stops a resident, in a process group of its own.

import { closeSync, existsSync, openSync, readFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { resolve } from "node:path";
import type { Environment } from "../../util/environment.ts";
import { EngineError, messageOf } from "../../util/errors.ts";
import { systemCode } from "../../util/files.ts";
import { checkReplaceable, type FileKind, removeFile, replaceFile } from "../../util/replace-file.ts";
import { beforeInterrupt, commandLineOf, startKeeper } from "../processes.ts";
import { PID_FILE, removeSocket } from "../worker/resident.ts";
import { connectResident } from "../worker/socket.ts";
import type { Greeting } from "../worker/wire.ts";
import { SPECULATIVE_PROTOCOL } from "../worker/wire.ts";

export const HEALTH_TIMEOUT_SECONDS = 5400;

const POLL_MS = 50;
/** From SIGTERM to SIGKILL. */
const GRACE_MS = 10_000;
const LOG_TAIL_LINES = 10;

export const READY_FILE: FileKind = { name: "a resident's ready mark", ours: /^\w+ \d+ \d+\n$/ };
const LOG_FILE: FileKind = {
  name: "a resident's log",
  elsewhere: "set RESIDENT_UP_LOG_DIR to another folder",
  ours: /^bench-worker: /,
};

/** Ends the process group $0, and removes the files that follow, if our end of the pipe closes. */
const END_WITH_OWNER = 'read -r _; kill -s TERM -- "-$0"; rm -f -- "$@"';

export interface ResidentLaunch {
  /** The worker's executable, with any arguments that come before its own. */
  readonly engine: readonly string[];
  readonly weights: string;
  readonly drafter?: string;
  /** An absolute path. */
  readonly socket: string;
  /** Takes the resident's output, so that it holds none of its caller's pipes open. */
  readonly log: string;
  readonly env: Environment;
  readonly timeoutSeconds: number;
}

/** Disposing it stops the resident. So does the end of this process, however it comes. */
export interface Resident extends AsyncDisposable {
  readonly pid: number;
  readonly hello: Greeting;
  /** Leaves it to the caller to answer stop signals. */
  release(): void;
  /** Lets the resident outlive this process. */
  detach(): Promise<void>;
}

export function defaultSocket(env: Environment): string {
  const time = new Date().toISOString().replace(/[-:]|\.\d+/g, "");
  return resolve(env.TMPDIR || tmpdir(), `bench-worker-resident.${process.pid}-${time}.sock`);
}

/** The process id in `pidfile`, if that process is still a resident, and at `socket` if one is given. */
export function livingResident(pidfile: string, socket = ""): number | undefined {
  const pid = existsSync(pidfile) ? Number(readFileSync(pidfile, "utf8")) : 0;
  return Number.isInteger(pid) && pid > 1 && isResident(pid, socket) ? pid : undefined;
}

/** An id may have passed to another program since it was written down. */
function isResident(pid: number, socket: string): boolean {
  const line = commandLineOf(pid);
  return line.includes(" resident ") && line.includes(` --socket ${socket}`);
}

export function signalGroup(pid: number, signal: NodeJS.Signals): void {
  try {
    process.kill(-pid, signal);
  } catch (error) {
    if (systemCode(error) !== "ESRCH") throw error;
  }
}

/** Does nothing more than tidy up if no resident is there. */
export async function stopResident(socket: string): Promise<void> {
  const pid = livingResident(`${socket}.pid`, socket);
  for (const signal of ["SIGTERM", "SIGKILL"] as const) {
    if (pid === undefined || !isResident(pid, socket)) break;
    signalGroup(pid, signal);
    const deadline = performance.now() + GRACE_MS;
    while (isResident(pid, socket) && performance.now() < deadline) await Bun.sleep(POLL_MS);
  }
  removeSocket(socket);
  removeFile(`${socket}.pid`, PID_FILE);
  removeFile(`${socket}.ready`, READY_FILE);
}

export function checkResidentFiles({ socket, log }: Pick<ResidentLaunch, "socket" | "log">): void {
  checkReplaceable(`${socket}.pid`, PID_FILE);
  checkReplaceable(`${socket}.ready`, READY_FILE);
  checkReplaceable(log, LOG_FILE);
}

export function logTail(log: string): string {
  return `${log} ends:\n${readFileSync(log, "utf8").trimEnd().split("\n").slice(-LOG_TAIL_LINES).join("\n")}`;
}

function spawn({ engine, weights, drafter, socket, log, env }: ResidentLaunch): Bun.Subprocess {
  const options = ["--weights", weights, ...(drafter ? ["--drafter", drafter] : [])];
  const serving = ["--speculative-protocol", SPECULATIVE_PROTOCOL, "--socket", socket];
  replaceFile(log, `bench-worker: Starting a resident at ${socket}\n`, LOG_FILE);
  const output = openSync(log, "a");
  try {
    return Bun.spawn([...engine, "resident", ...options, ...serving], {
      env: { ...env, BENCH_WORKER_RESIDENT_SOCKET: undefined },
      stdio: ["ignore", output, output],
      detached: true,
    });
  } catch (cause) {
    const message = `Cannot start ${engine[0]}: ${messageOf(cause)}. Build it with \`bun run build\`.`;
    throw new EngineError("worker_failure", message, { cause });
  } finally {
    closeSync(output);
  }
}

async function probe(socket: string): Promise<Greeting | undefined> {
  using link = await connectResident(socket).catch(() => undefined);
  return link?.greeting.ok ? link.greeting : undefined;
}

async function untilHealthy(
  child: Bun.Subprocess,
  { socket, log, timeoutSeconds }: ResidentLaunch,
): Promise<Greeting> {
  const fail = (fault: string): never => {
    throw new EngineError("worker_failure", `The resident ${fault}. ${logTail(log)}`);
  };
  let probing: Promise<Greeting | undefined> | undefined;
  for (const deadline = performance.now() + 1000 * timeoutSeconds; performance.now() < deadline; ) {
    // A socket can accept long before its owner speaks, so one probe may span many polls.
    probing ??= probe(socket).finally(() => {
      probing = undefined;
    });
    const hello = await Promise.race([probing, Bun.sleep(POLL_MS)]);
    if (hello) return hello;
    if (child.exitCode !== null || child.signalCode)
      fail(`ended with ${child.signalCode ?? `status ${child.exitCode}`}`);
    if (!probing) await Bun.sleep(POLL_MS);
  }
  return fail(
    `gave no hello in ${timeoutSeconds} s. Raise RESIDENT_UP_HEALTH_TIMEOUT_S if it was still loading`,
  );
}

/** Returns once the resident has said hello. If it never does, nothing is left of it but its log. */
export async function startResident(launch: ResidentLaunch): Promise<Resident> {
  const { socket } = launch;
  checkResidentFiles(launch);
  const guard = beforeInterrupt(() => stopResident(socket));
  await using onFailure = new AsyncDisposableStack();
  onFailure.use(guard);
  onFailure.defer(() => void removeFile(`${socket}.pid`, PID_FILE));
  // Fails, if it is going to, before there is a process to lose track of.
  replaceFile(`${socket}.pid`, "", PID_FILE);
  const child = spawn(launch);
  child.unref();
  const keeper = startKeeper(END_WITH_OWNER, [`${child.pid}`, `${socket}.pid`, `${socket}.ready`], {
    stderr: "ignore",
  });
  const dismiss = async (): Promise<void> => {
    keeper.kill("SIGKILL");
    await keeper.exited;
  };
  onFailure.defer(dismiss);
  replaceFile(`${socket}.pid`, `${child.pid}\n`, PID_FILE);
  // The keeper stays until the resident has gone.
  onFailure.defer(() => stopResident(socket));
  const hello = await untilHealthy(child, launch);
  const running = onFailure.move();
  return {
    pid: child.pid,
    hello,
    release: () => guard[Symbol.dispose](),
    detach: () => dismiss().then(() => guard[Symbol.dispose]()),
    [Symbol.asyncDispose]: () => running.disposeAsync(),
  };
}
