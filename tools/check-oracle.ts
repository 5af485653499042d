import { existsSync } from "node:fs";
import { join } from "node:path";
import { defineCommand } from "citty";
import { consola } from "consola";
import { BACKEND_CHOICES, type BackendChoice, openBackend } from "../src/backends/open.ts";
import { Engine } from "../src/engine/engine.ts";
import type { Backend } from "../src/graph/backend.ts";
import { ReferenceBackend } from "../src/graph/reference/backend.ts";
import { PRECISIONS, type Precision } from "../src/graph/tensor.ts";
import { openCheckpoint } from "../src/weights/checkpoint.ts";
import { openDrafter } from "../src/weights/drafters/open.ts";
import { buildLibraries } from "./native/build.ts";
import { checkDrafter, HIDDEN_LIMIT } from "./oracle/drafter.ts";
import { checkTarget, LOGIT_LIMITS } from "./oracle/target.ts";
import { runTool } from "./run-tool.ts";

type Choice = BackendChoice | "reference";

function open(backend: Choice, precision: Precision): Backend {
  if (backend === "reference") return new ReferenceBackend();
  const onPassedOver = (device: string, reason: string): void => consola.info(`Not ${device}: ${reason}`);
  return openBackend({ backend, precision, onPassedOver });
}

async function check(directory: string, choice: Choice): Promise<boolean> {
  const target = existsSync(join(directory, "target")) ? join(directory, "target") : directory;
  if (!existsSync(join(target, "expected.json")))
    throw new Error(
      `There is no expected.json in ${directory} or its target/. Name a folder with a recording.`,
    );
  using checkpoint = openCheckpoint(target);
  if (choice !== "reference") await buildLibraries(choice === "auto" ? {} : { only: [choice] });
  let passed = true;
  for (const precision of choice === "reference" ? (["exact"] as const) : PRECISIONS) {
    using backend = open(choice, precision);
    console.log(`${backend.name}: ${backend.device}, ${precision}, limit ${LOGIT_LIMITS[precision]}`);
    for (const result of checkTarget(new Engine(backend, checkpoint), target)) {
      const figures = `largest logit error ${result.largestError.toPrecision(3)}`;
      const tokens = `${result.changed} of ${result.tokens} tokens changed`;
      console.log(`  ${result.passed ? "ok  " : "FAIL"} ${result.name}: ${figures}, ${tokens}`);
      passed &&= result.passed;
    }
    for (const folder of ["mtp", "dflash"]
      .map((mode) => join(directory, mode))
      .filter((path) => existsSync(path))) {
      using drafter = openDrafter(folder, checkpoint.config);
      const limit = precision === "exact" ? `, limit ${100 * HIDDEN_LIMIT}% on its hidden states` : "";
      console.log(`  ${drafter.mode}${limit}`);
      for (const result of checkDrafter(new Engine(backend, checkpoint, { drafter }), folder)) {
        const { name, hiddenError, verifyError, rightRounds, rounds } = result;
        const figures = `hidden error ${(100 * hiddenError).toPrecision(2)}%, verify logit error ${verifyError.toPrecision(3)}`;
        console.log(
          `  ${result.passed ? "ok  " : "FAIL"} ${name}: ${figures}, ${rightRounds} of ${rounds} rounds the same`,
        );
        passed &&= result.passed;
      }
    }
  }
  return passed;
}

await runTool(
  defineCommand({
    meta: { description: "Compare the engine's logits with an outside recording." },
    args: {
      directory: {
        type: "positional",
        description:
          "A checkpoint with expected.json, or a folder with one as target/, and any mtp/ and dflash/",
      },
      backend: {
        type: "enum",
        options: [...BACKEND_CHOICES, "reference"],
        default: "auto",
        description: "The device",
      },
    },
    async run({ args }) {
      process.exitCode = (await check(args.directory as string, args.backend as Choice)) ? 0 : 1;
    },
  }),
);
