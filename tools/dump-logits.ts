// Writes what tools/reference/compare_transformers.py reads: the logits after every position of a random
// prompt and of its greedy continuation, at both precisions. `fast` is fed the tokens that `exact` chose.

import { defineCommand } from "citty";
import { BACKEND_CHOICES, type BackendChoice, openBackend } from "../src/backends/open.ts";
import { parseCount } from "../src/cli/options.ts";
import { Engine } from "../src/engine/engine.ts";
import { speculativeStep } from "../src/engine/speculative/step.ts";
import { seededPrompts } from "../src/eval/speed.ts";
import { PRECISIONS, type Precision } from "../src/graph/tensor.ts";
import { bytesOf } from "../src/util/files.ts";
import { textFile, writeFolder } from "../src/util/output-folder.ts";
import { runWithProgress } from "../src/util/progress.ts";
import { openCheckpoint } from "../src/weights/checkpoint.ts";
import { buildLibraries } from "./native/build.ts";
import { runTool } from "./run-tool.ts";

await runTool(
  defineCommand({
    meta: { description: "Write logits for comparison with Hugging Face transformers." },
    args: {
      checkpoint: { type: "positional", description: "The model's folder" },
      output: { type: "positional", description: "A folder for tokens.json, exact.f32 and fast.f32" },
      backend: { type: "enum", options: [...BACKEND_CHOICES], default: "auto", description: "The device" },
      prompt: { type: "string", default: "512", description: "Tokens of the random prompt" },
      steps: { type: "string", default: "128", description: "Tokens to generate" },
    },
    async run({ args }) {
      const output = args.output as string;
      using checkpoint = openCheckpoint(args.checkpoint as string);
      const [prompt] = seededPrompts(checkpoint.config.vocab, parseCount("--prompt", args.prompt));
      const steps = parseCount("--steps", args.steps);
      const generated: number[] = [];
      await buildLibraries();
      const logitsAt = (precision: Precision): Uint8Array[] => {
        using backend = openBackend({ backend: args.backend as BackendChoice, precision });
        console.log(`${backend.name}: ${backend.device}, ${precision}`);
        const engine = new Engine(backend, checkpoint);
        const sequence = engine.open();
        const rows = engine.score(sequence, prompt, { logits: true });
        for (let step = 0; step < steps; step++) {
          generated[step] ??= rows[rows.length - 1].token;
          const stream = { sequence, lastToken: generated[step] };
          rows.push(...speculativeStep(engine, [{ stream, draft: 0 }], { logits: true })[0].predictions);
        }
        return rows.map(({ logits }) => bytesOf(logits as Float32Array));
      };
      const bytes = 4 * checkpoint.config.vocab * (prompt.length + steps);
      const dumps = PRECISIONS.map((precision) => {
        const rows = logitsAt(precision);
        return { name: `${precision}.f32`, bytes, chunks: () => rows };
      });
      const files = [...dumps, textFile("tokens.json", JSON.stringify({ prompt, generated }))];
      await runWithProgress(
        "dump-logits",
        writeFolder({ output, command: "dump-logits", elsewhere: "name another folder", files }),
      );
      console.log(`${new Set(generated).size} distinct tokens in ${steps}`);
    },
  }),
);
