import { existsSync } from "node:fs";
import { defineCommand } from "citty";
import { MetalBackend } from "../../backends/metal/backend.ts";
import { checkTuningPlace, removeTuning, tuningPath, writeTuning } from "../../backends/metal/tuning-file.ts";
import { FAMILIES, type Family } from "../../backends/metal/variants.ts";
import { openBackend } from "../../backends/open.ts";
import { type Outcome, tuneFamily } from "../../eval/tune.ts";
import { loadWork, TUNE_SHAPES } from "../../eval/tune-work.ts";
import { Rig } from "../../graph/conformance/case.ts";
import { deviceArgs, deviceOptions } from "../device-options.ts";
import { parseChoice, parseCount } from "../options.ts";

const MAX_ROUNDS = 1000;

function say(line: string): void {
  process.stdout.write(`${line}\n`);
}

function row(family: string, variant: string, median: string, ratio: string, note = ""): void {
  say(
    `${family.padEnd(12)}${variant.padEnd(18)}${median.padStart(10)}${ratio.padStart(10)}  ${note}`.trimEnd(),
  );
}

function report(family: Family, { timings, faults, preset, chosen }: Outcome): void {
  const best = Math.min(...timings.map(({ milliseconds }) => milliseconds));
  for (const { variant, milliseconds } of timings) {
    const notes = [...(variant === chosen ? ["chosen"] : []), ...(variant === preset ? ["default"] : [])];
    row(family, variant, milliseconds.toFixed(3), `${(milliseconds / best).toFixed(2)}x`, notes.join(", "));
  }
  for (const fault of faults) say(`${family.padEnd(12)}${fault}`);
}

export default defineCommand({
  meta: { name: "tune", description: "Time Metal's kernel variants on this GPU, and store the fastest" },
  args: {
    backend: deviceArgs.backend,
    rounds: { type: "string", valueHint: "N", default: "15", description: "Timed runs of each variant" },
    size: {
      type: "string",
      valueHint: "27b|tiny",
      default: "27b",
      description: "The shapes to time. tiny only tries out the command",
    },
    reset: { type: "boolean", description: "Remove this GPU's stored choice, and time nothing" },
  },
  run({ args }): void {
    const rounds = parseCount("--rounds", args.rounds, MAX_ROUNDS);
    const size = parseChoice("--size", args.size, ["27b", "tiny"]);
    using backend = openBackend({
      ...deviceOptions({ backend: args.backend }, "exact"),
      tuned: false,
      selfTest: args.reset ? false : undefined,
      onPassedOver: (what, reason) => say(`Passed over ${what}: ${reason}`),
    });
    if (!(backend instanceof MetalBackend)) {
      say(`There is nothing to tune on ${backend.name}: only Metal has kernel variants to choose among.`);
      return;
    }
    const path = tuningPath(backend.metal);
    if (args.reset) {
      say(removeTuning(backend.metal) ? `Removed ${path}.` : `There is no ${path} to remove.`);
      return;
    }

    if (size !== "tiny") checkTuningPlace(backend.metal);
    say(`Tuning ${backend.metal.name} at the ${size} shapes. Keep other programs off the GPU meanwhile.\n`);
    using rig = new Rig(backend, "tune");
    const workOf = loadWork(rig, TUNE_SHAPES[size]);
    const choice = { ...backend.choice };
    row("Work", "Variant", "Median ms", "To best");
    for (const family of FAMILIES) {
      // Int8 has to beat the matmuls that were just chosen.
      const outcome = backend.under(choice, () => tuneFamily(backend, family, workOf(family), rounds));
      report(family, outcome);
      choice[family] = outcome.chosen;
    }
    if (size === "tiny" && existsSync(path)) {
      say(`\nThese shapes say nothing about the real model, so ${path} stays as it is.`);
      return;
    }
    const { previous } = writeTuning(backend.metal, choice);
    say(`\nStored the choice in ${path}${previous ? `, and the one before in ${previous}` : ""}.`);
    if (size === "tiny")
      say("It says nothing about the real model. Run `mlxfast tune` again, or with --reset.");
  },
});
