// The commands of `bench-worker`, which `mlxfast` also runs when it is its own worker.

import type { Engine } from "../../../engine/engine.ts";
import { agrees, parityReport, readParityCase, traceParity } from "../../../track/judge/parity.ts";
import { attach } from "../../../track/worker/attach.ts";
import { runnerIdentity, runnerManifest } from "../../../track/worker/manifest.ts";
import { listen, PID_FILE, vacate } from "../../../track/worker/resident.ts";
import { type Channel, serve } from "../../../track/worker/serve.ts";
import { warmDepths, warmUp } from "../../../track/worker/warm-up.ts";
import { environment } from "../../../util/environment.ts";
import { messageOf } from "../../../util/errors.ts";
import { checkReplaceable } from "../../../util/replace-file.ts";
import { readConfig } from "../../../weights/config.ts";
import { deviceOptions, openDevice, WORKER_PRECISION } from "../../device-options.ts";
import { asksForHelp, usageOf } from "../../options.ts";
import { load, say } from "./load.ts";
import { parseWorkerOptions, type WorkerOptions, workerCommand } from "./options.ts";

const DIFFERS = 1;
const FAILED = 2;

/** The track's prompt, and the longer one that it has a resident prefill first. */
const TRACK_PROMPT = 512;
const RESIDENT_PROMPT = 1024;

type OptionsOf<Verb> = Extract<WorkerOptions, { verb: Verb }>;

/** On a CPU recording is cheap, and long prompts are not. */
function warmWith(...prompts: number[]): (engine: Engine) => void {
  return (engine) => {
    if (engine.backend.name === "cpu") return warmUp(engine, 4, 2);
    for (const prompt of prompts) warmUp(engine, prompt, 8);
    warmDepths(engine);
  };
}

function standardChannel(): Channel {
  // A client that has closed its end wants no more replies.
  process.stdout.on("error", () => process.exit(0));
  return { input: Bun.stdin.stream(), send: (line) => process.stdout.write(line) };
}

async function serveStandardStreams(options: OptionsOf<"runtime-worker">): Promise<number> {
  const { BENCH_WORKER_RESIDENT_SOCKET: socket, BENCH_WORKER_RESIDENT_HELLO: identify } = environment;
  if (socket?.trim()) {
    await attach(standardChannel(), { ...options, socket, identify: identify === "1" });
  } else {
    using owner = new DisposableStack();
    const { engine, ...loaded } = load(options, owner, warmWith(TRACK_PROMPT));
    await serve(engine, standardChannel(), { ...options, ...loaded });
  }
  return 0;
}

async function reside(options: OptionsOf<"resident">): Promise<number> {
  if (options.pidfile) checkReplaceable(options.pidfile, PID_FILE);
  await vacate(options.socket);
  const cold = /^(0|false|no|off)$/i.test(environment.BENCH_WORKER_RESIDENT_WARM?.trim() ?? "");
  using owner = new DisposableStack();
  const { engine, ...loaded } = load(
    options,
    owner,
    cold ? undefined : warmWith(RESIDENT_PROMPT, TRACK_PROMPT),
  );
  const stopped = new Promise((resolve) => process.on("SIGINT", resolve).on("SIGTERM", resolve));
  owner.use(await listen(engine, { ...options, ...loaded }));
  say(`Listening at ${options.socket}`);
  await stopped;
  return 0;
}

/** The manifest names the back end, so `auto` has to open one. */
function printManifest({ weights, device, digest }: OptionsOf<"manifest">): number {
  if (weights !== undefined) readConfig(weights);
  const { backend } = deviceOptions(device, WORKER_PRECISION);
  using opened = backend === "auto" ? openDevice(device, WORKER_PRECISION) : undefined;
  const name = opened?.name ?? backend;
  process.stdout.write(`${digest ? runnerIdentity(name).manifest_sha256 : runnerManifest(name)}\n`);
  return 0;
}

function compareWithGolden(options: OptionsOf<"diag-parity">): number {
  const golden = readParityCase(options.golden, options.steps);
  using owner = new DisposableStack();
  const steps = traceParity(load(options, owner).engine, golden);
  process.stdout.write(parityReport(steps));
  return steps.every(agrees) ? 0 : DIFFERS;
}

async function dispatch(options: WorkerOptions): Promise<number> {
  switch (options.verb) {
    case "runtime-worker":
      return serveStandardStreams(options);
    case "resident":
      return reside(options);
    case "manifest":
      return printManifest(options);
    case "diag-parity":
      return compareWithGolden(options);
  }
}

/** Returns the exit status. */
export async function runWorker(rawArgs: readonly string[]): Promise<number> {
  const usage = async (): Promise<string> =>
    (await usageOf(workerCommand(rawArgs))).replace(/(--[\w-]+)=</g, "$1 <");
  if (asksForHelp(rawArgs)) {
    process.stdout.write(await usage());
    return 0;
  }
  let options: WorkerOptions;
  try {
    options = parseWorkerOptions(rawArgs);
  } catch (error) {
    say(`${messageOf(error)}\n\n${(await usage()).trimEnd()}`);
    return FAILED;
  }
  return dispatch(options).catch((error) => {
    say(messageOf(error));
    return FAILED;
  });
}
