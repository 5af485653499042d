#!/usr/bin/env bun
// The `bench-worker` entry point.

import { openPack } from "../checkpoint/pack.ts";
import { Engine } from "../engine/engine.ts";
import { messageOf } from "../errors.ts";
import { CONNECTION_SLOTS } from "../protocol/connection.ts";
import { serve } from "../protocol/serve.ts";
import { warmUp } from "../protocol/warm-up.ts";
import { openDevice } from "./device-options.ts";
import { asksForHelp, usageOf } from "./options.ts";
import { parseWorkerOptions, WORKER_PRECISION, type WorkerOptions, workerCommand } from "./worker-options.ts";

const FAILED = 2;

/** A GPU records the track's prompt length. On a CPU recording is cheap, and that prompt is not. */
const WARM_UP = { cpu: { prompt: 4, steps: 2 }, gpu: { prompt: 512, steps: 8 } } as const;

/** benchd hides a line with the word "expected", which the JSON parser and zod put in their messages. */
function say(text: string): void {
  const reworded = text.replace(/(?<=[ (])(un)?expected(?= )/gi, (_, un) => (un ? "stray" : "wanted"));
  process.stderr.write(`bench-worker: ${reworded}\n`);
}

async function usage(): Promise<string> {
  return (await usageOf(workerCommand)).replace(/(--[\w-]+)=</g, "$1 <");
}

/** The back end goes on `owner`. */
function load(options: WorkerOptions, owner: DisposableStack): Engine {
  const started = performance.now();
  for (const name of options.resources) say(`This model does not use the resource ${name}.`);
  using pack = openPack(options.weights);
  if (pack.synthetic) say("The weights are synthetic, so the tokens mean nothing.");
  const backend = owner.use(openDevice(options.device, WORKER_PRECISION));
  const engine = new Engine(backend, pack, { slots: CONNECTION_SLOTS, kvBytes: options.kvBytes });
  const loaded = performance.now();
  const { prompt, steps } = WARM_UP[backend.name === "cpu" ? "cpu" : "gpu"];
  warmUp(engine, prompt, steps);

  if (options.verbose) {
    const summary = {
      weights: pack.directory,
      synthetic: pack.synthetic,
      layers: pack.geometry.layers.length,
      backend: backend.name,
      device: backend.device,
      precision: backend.precision,
      drafter: "none",
      kv_bytes: options.kvBytes,
      allocated_bytes: backend.memory().allocated,
      load_seconds: ((loaded - started) / 1000).toFixed(3),
      warm_up_seconds: ((performance.now() - loaded) / 1000).toFixed(3),
    };
    for (const [key, value] of Object.entries(summary)) process.stderr.write(`${key}=${value}\n`);
  }
  return engine;
}

async function main(rawArgs: readonly string[]): Promise<number> {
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
  using owner = new DisposableStack();
  const engine = load(options, owner);
  // A client that has closed its end wants no more replies.
  process.stdout.on("error", () => process.exit(0));
  await serve(engine, { input: Bun.stdin.stream(), send: (line) => process.stdout.write(line) }, options);
  return 0;
}

process.exitCode = await main(process.argv.slice(2)).catch((error) => {
  say(messageOf(error));
  return FAILED;
});
