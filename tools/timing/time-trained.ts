// Times the trained test model on the CPU: beside llama.cpp in alternating runs, with and without prompt lookup, and
// from a cold start.

import { readFileSync } from "node:fs";
import { join } from "node:path";
import { defineCommand } from "citty";
import { openBackend } from "../../src/backends/open.ts";
import { parseCount } from "../../src/cli/options.ts";
import { Engine } from "../../src/engine/engine.ts";
import { median } from "../../src/eval/speed.ts";
import { table } from "../../src/eval/speed-report.ts";
import { SMOLLM2 } from "../../src/hub/catalogue.ts";
import { setupContext } from "../../src/hub/provision.ts";
import { locateRelease } from "../../src/llm/locate.ts";
import { environment } from "../../src/util/environment.ts";
import { openCheckpoint } from "../../src/weights/checkpoint.ts";
import { loadModel } from "../bin/library.ts";
import { ROOT } from "../native/target.ts";
import { runTool } from "../run-tool.ts";
import { ownRates, PROMPT, peerRates } from "./peer.ts";

const REPLY_TOKENS = 200;

const guide = readFileSync(join(ROOT, "correctness_prompts/smollm2-135m/guide.txt"), "utf8");
const code = readFileSync(join(ROOT, "src/weights/expectations.ts"), "utf8");
const ASKS = {
  copying: `Rewrite this guide as a list.\n\n${guide}`,
  editing: `Rename the parameter path to file in this code, and give the whole code.\n\n\`\`\`ts\n${code}\`\`\``,
  "open-ended": "Write a short story about a lighthouse keeper who finds a message in a bottle.",
};

/** Until the compiled command writes its first token, and its second, for which it loads the weights. */
async function coldStart(threads: number): Promise<number[]> {
  const began = performance.now();
  const words = [
    "generate",
    "-m",
    SMOLLM2.name,
    "--backend",
    "cpu",
    "--threads",
    `${threads}`,
    "-n",
    "2",
    "--temperature",
    "0",
    "Hi",
  ];
  const child = Bun.spawn([join(ROOT, "mlxfast"), ...words], { stderr: "ignore" });
  const times: number[] = [];
  for await (const _ of child.stdout) times.push(performance.now() - began);
  if ((await child.exited) !== 0 || times.length < 2)
    throw new Error("./mlxfast generate failed. Run `bun run build`.");
  return times;
}

await runTool(
  defineCommand({
    meta: { description: "Time SmolLM2-135M on the CPU, beside llama.cpp." },
    args: {
      peer: { type: "positional", description: "The llama-bench program" },
      gguf: { type: "positional", description: "The same model as a 16-bit GGUF" },
      threads: { type: "string", default: "2", description: "For both" },
      runs: { type: "string", default: "5", description: "Rounds, of which the median is shown" },
    },
    async run({ args }) {
      const [threads, runs] = [parseCount("--threads", args.threads), parseCount("--runs", args.runs)];
      const { path } = await locateRelease(SMOLLM2, setupContext(environment));
      const options = { model: path, backend: "cpu", threads, cacheBytes: 0, log: () => {} } as const;
      await using plain = await loadModel({ ...options, drafter: "none" });
      await using lookup = await loadModel({ ...options, drafter: "lookup" });
      using backend = openBackend({ backend: "cpu", precision: "fast", threads });
      using checkpoint = openCheckpoint(path);
      const engine = new Engine(backend, checkpoint);

      const figures = new Map<string, number[]>();
      const note = (name: string, value: number): void => void figures.getOrInsert(name, []).push(value);
      for (let run = 0; run < runs; run++) {
        const rates = {
          "llama.cpp": await peerRates(
            args.peer as string,
            ["-m", args.gguf as string, "-t", threads],
            [PROMPT],
          ),
          mlxfast: ownRates(engine, [PROMPT]),
        };
        for (const [name, [prefill, decode]] of Object.entries(rates)) {
          note(`${name} prefill, tok/s`, prefill);
          note(`${name} decode, tok/s`, decode);
        }
        for (const [name, content] of Object.entries(ASKS)) {
          const request = {
            messages: [{ role: "user", content }],
            maxTokens: REPLY_TOKENS,
            sampling: { temperature: 0 },
          } as const;
          const [serial, drafted] = [await plain.generate(request), await lookup.generate(request)];
          if (serial.content !== drafted.content) throw new Error(`Lookup changed the ${name} reply.`);
          const { generated, accepted, decodeMs } = drafted.usage;
          note(`${name}, tokens`, generated);
          note(`${name}, serial tok/s`, (1000 * (generated - 1)) / serial.usage.decodeMs);
          note(`${name}, lookup tok/s`, (1000 * (generated - 1)) / decodeMs);
          note(`${name}, tokens a step`, (generated - 1) / (generated - 1 - accepted));
        }
        // A virtual machine may give idle memory back to its host, and the first start then pays to get it again.
        for (const name of ["cold start", "another start at once"]) {
          const [first, second] = await coldStart(threads);
          note(`${name}, to the first token, ms`, first);
          note(`${name}, to the second token, ms`, second);
        }
      }
      const rows = [...figures].map(([name, values]) => [
        name,
        ...[median(values), Math.min(...values), Math.max(...values)].map((value) => value.toFixed(2)),
      ]);
      console.log([backend.device, ...table([["", "median", "least", "most"], ...rows])].join("\n"));
    },
  }),
);
