// The CPU's real kernels under TSan, at many shapes and thread counts. A race stops the library, and TSan prints where
// it is. MLXFAST_FUZZ_MINUTES draws more workloads, and adds the conformance suite.

import { beforeAll, expect, test } from "bun:test";
import { join } from "node:path";
import { CpuBackend } from "../../src/backends/cpu/backend.ts";
import { bind, launch } from "../../src/backends/launch.ts";
import { findLibrary } from "../../src/backends/libraries.ts";
import { NativeDevice } from "../../src/backends/library.ts";
import { PARAMS } from "../../src/backends/params.ts";
import { Engine } from "../../src/engine/engine.ts";
import { CASES, checkCase } from "../../src/graph/conformance/suite.ts";
import { PRECISIONS } from "../../src/graph/tensor.ts";
import { Random } from "../../src/util/random.ts";
import { openCheckpoint } from "../../src/weights/checkpoint.ts";
import { openDrafter } from "../../src/weights/drafters/open.ts";
import "../support/backends.ts";
import { tinyCheckpoint, tinyDrafterDirectory } from "../support/checkpoints.ts";
import { DENSE_CONFIGS, writeDense } from "../support/dense.ts";
import { text } from "../support/engine.ts";
import { coreOn, drain, HOT, submit } from "../support/requests.ts";
import { systemSuite } from "../support/system.ts";
import { buildLibraries, buildReaders, commandFor } from "./build.ts";

const MINUTES = Number(process.env.MLXFAST_FUZZ_MINUTES ?? 0);
const PATIENCE_MS = 600_000 * (1 + MINUTES);
const WORKLOADS_A_MINUTE = 15;
const THREADS = [2, 3, 5, 8, 17];
const MODELS = ["dense", "mtp", "dflash", "tiny-tied", "dense", "tiny-gen1", "tiny-4096"];

function workloadOf(seed) {
  const random = new Random(seed);
  const pick = (list) => list[random.below(list.length)];
  const model = MODELS[seed % MODELS.length];
  const longest = model === "dense" ? 300 : MINUTES ? 70 : 8;
  return {
    model,
    dense: pick(Object.keys(DENSE_CONFIGS)),
    pool: seed % 3 === 2 ? "real" : "apart",
    threads: pick(THREADS),
    precision: pick(PRECISIONS),
    weights: pick(["2bit", "trits"]),
    kvBits: pick([16, 8, 4]),
    lazy: pick([true, false]),
    prompts: Array.from({ length: 1 + random.below(3) }, () => 1 + random.below(longest)),
    tableGain: pick([0, 3]),
  };
}

/** The tokens and log-probabilities of a batch of sampled requests. */
function repliesOn(library, threads, { model, dense, precision, weights, kvBits, lazy, prompts, tableGain }) {
  using backend = new CpuBackend(
    precision,
    new NativeDevice(library, threads, ""),
    { weights },
    lazy,
    tableGain,
  );
  const mode = ["mtp", "dflash"].find((name) => name === model);
  const folder = model === "dense" ? writeDense(DENSE_CONFIGS[dense]) : tinyCheckpoint(mode ? "tiny" : model);
  using checkpoint = openCheckpoint(folder);
  using drafter = mode && openDrafter(tinyDrafterDirectory(mode), checkpoint.config);
  const engine = new Engine(backend, checkpoint, { slots: 3, context: 64, kvBits, drafter });
  const core = coreOn(engine, { depth: mode ? 3 : "auto" });
  const replies = prompts.map((length, i) =>
    submit(core, {
      prompt: text(i, length).map((token) => token % checkpoint.config.vocab),
      maxTokens: 3,
      logprobs: 4,
      sampling: HOT,
    }),
  );
  drain(core);
  for (const { outcome } of replies) if (outcome instanceof Error) throw outcome;
  return replies.map(({ choices }) => choices);
}

systemSuite("under ThreadSanitizer", () => {
  let libraries = {};
  beforeAll(async () => {
    using device = new NativeDevice(findLibrary("cpu"), 1, "");
    libraries = await buildLibraries(device.facts().kernels);
  }, PATIENCE_MS);

  test(
    "replies have the bits that one thread gives",
    () => {
      for (let seed = 0; seed < 3 + WORKLOADS_A_MINUTE * MINUTES; seed++) {
        const workload = workloadOf(seed);
        if (MINUTES) console.log(JSON.stringify(workload));
        expect(repliesOn(libraries[workload.pool], workload.threads, workload)).toEqual(
          repliesOn(findLibrary("cpu"), 1, workload),
        );
      }
    },
    PATIENCE_MS,
  );

  test.if(MINUTES > 0)(
    "every op conforms",
    () => {
      for (const [i, entry] of CASES.filter(({ large }) => !large).entries()) {
        const native = new NativeDevice(libraries.apart, THREADS[i % THREADS.length], "");
        using backend = new CpuBackend(PRECISIONS[i % 2], native, { weights: "2bit" }, false);
        expect([entry.name, checkCase(entry, backend).passed]).toEqual([entry.name, true]);
      }
    },
    PATIENCE_MS,
  );

  test(
    "the CUDA library's readers give a file's bytes",
    async () => {
      const command = [...commandFor(await buildReaders()), join(tinyCheckpoint(), "model.safetensors")];
      expect(Bun.spawnSync(command, { stderr: "inherit" }).exitCode).toBe(0);
    },
    PATIENCE_MS,
  );

  // This comes last, since it ends the server.
  test("a planted race, of two tasks with one output, is reported", () => {
    const device = new NativeDevice(libraries.apart, 2, "");
    const place = { handle: device.createBuffer(256), offset: 0 };
    const bound = bind(PARAMS.TopK, {
      x: place,
      partials: place,
      out: { ...place, offset: 128 },
      rows: 1,
      width: 8,
      k: 1,
      slices: 1,
    });
    const run = (copies) => device.run(device.createProgram([launch("top_k", bound, { grid: [1, copies] })]));
    run(1);
    expect(() => run(2)).toThrow("has stopped");
  });
});
