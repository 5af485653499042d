// Checks and times Metal's kernel variants, and picks one of each family.

import type { MetalBackend } from "../backends/metal/backend.ts";
import { type Family, variantsOf } from "../backends/metal/variants.ts";
import { EngineError } from "../util/errors.ts";
import { median } from "./speed.ts";
import { timeWork, type Work } from "./tune-work.ts";

/** A variant must beat the default by this share. Less is within the noise of a GPU that also draws a screen. */
const MARGIN = 0.02;
/** Untimed. A first run builds state in the driver, and the GPU's clock takes a while to rise. */
const WARM_ROUNDS = 2;

export interface Timing {
  readonly variant: string;
  readonly milliseconds: number;
}

export interface Outcome {
  readonly timings: readonly Timing[];
  /** Why the other variants were left out. */
  readonly faults: readonly string[];
  readonly preset: string;
  readonly chosen: string;
}

/** Medians. Each round times every variant and starts one further on, so that heat favours none. */
export function timeInTurn(
  variants: readonly string[],
  rounds: number,
  time: (variant: string) => number,
): Timing[] {
  const samples = variants.map((): number[] => []);
  for (let round = 0; round < WARM_ROUNDS + rounds; round++) {
    for (let turn = 0; turn < variants.length; turn++) {
      const index = (round + turn) % variants.length;
      samples[index].push(time(variants[index]));
    }
  }
  return variants.map((variant, i) => ({ variant, milliseconds: median(samples[i].slice(WARM_ROUNDS)) }));
}

export function pickVariant(timings: readonly Timing[], preset: string): string {
  const best = timings.reduce((a, b) => (b.milliseconds < a.milliseconds ? b : a));
  const held = timings.find(({ variant }) => variant === preset);
  return held && best.milliseconds >= (1 - MARGIN) * held.milliseconds ? preset : best.variant;
}

export function tuneFamily(backend: MetalBackend, family: Family, work: Work, rounds: number): Outcome {
  const choiceOf = (variant: string) => ({ ...backend.choice, [family]: variant });
  const checked = variantsOf(family, !backend.metal.noTensorOps).map((variant) => ({
    variant,
    fault: backend.faultOf(choiceOf(variant), [family]),
  }));
  const faults = checked.flatMap(({ fault }) => fault ?? []);
  const sound = checked.filter(({ fault }) => !fault).map(({ variant }) => variant);
  if (sound.length === 0) {
    const remedy = "Use --backend cpu, and report this message.";
    throw new EngineError("device_failure", `No variant for ${family} works: one ${faults[0]}. ${remedy}`);
  }

  using owned = new DisposableStack();
  const programs = sound.map((variant) =>
    owned.use(backend.under(choiceOf(variant), () => backend.compile(work.graph))),
  );
  const timings = timeInTurn(sound, rounds, (variant) => timeWork(programs[sound.indexOf(variant)], work));
  const preset = backend.choice[family];
  return { timings, faults, preset, chosen: pickVariant(timings, preset) };
}
