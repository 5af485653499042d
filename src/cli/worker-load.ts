import { openPack } from "../checkpoint/pack.ts";
import { Engine } from "../engine/engine.ts";
import { CONNECTION_SLOTS } from "../protocol/connection.ts";
import { openDevice } from "./device-options.ts";
import { type LoadOptions, WORKER_PRECISION } from "./worker-options.ts";

/** benchd hides a line with the word "expected", which the JSON parser and zod put in their messages. */
export function say(text: string): void {
  const reworded = text.replace(/(?<=[ (])(un)?expected(?= )/gi, (_, un) => (un ? "stray" : "wanted"));
  process.stderr.write(`bench-worker: ${reworded}\n`);
}

/** Loads the model and passes it to `warm`. The back end goes on `owner`. */
export function load(options: LoadOptions, owner: DisposableStack, warm?: (engine: Engine) => void): Engine {
  const started = performance.now();
  for (const name of options.resources) say(`This model does not use the resource ${name}.`);
  using pack = openPack(options.weights);
  if (pack.synthetic) say("The weights are synthetic, so the tokens mean nothing.");
  if (options.drafter) throw new Error(`This build cannot load the drafter ${options.drafter}.`);
  const backend = owner.use(openDevice(options.device, WORKER_PRECISION));
  const engine = new Engine(backend, pack, { slots: CONNECTION_SLOTS, kvBytes: options.kvBytes });
  const loaded = performance.now();
  warm?.(engine);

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
