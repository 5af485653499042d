// Metal as a back end: which kernels it runs, and what they must pass first.

import { z } from "zod";
import type { Case } from "../../graph/conformance/case.ts";
import { examine, quickChecks } from "../../graph/conformance/self-test.ts";
import { KV_BITS, type KvBits } from "../../graph/ops.ts";
import type { Precision } from "../../graph/tensor.ts";
import { EngineError } from "../../util/errors.ts";
import type { NativeDevice } from "../library.ts";
import type { LoweringOptions } from "../lowering.ts";
import { NativeBackend } from "../native-backend.ts";
import { fusionChecks, type Under, variantChecks } from "./checks.ts";
import { metalLowering } from "./lowering.ts";
import { entryNote, NO_TUNING, readTuning } from "./tuning-file.ts";
import { type Choice, defaultChoice, FAMILIES, type Family, usesTensorOps } from "./variants.ts";

const MetalFacts = z.object({
  name: z.string(),
  system: z.string(),
  sourceHash: z.string(),
  tensorUnits: z.boolean(),
  /** Why the host has no tensor kernels: the GPU, the system or the trial compile. */
  noTensorOps: z.string().optional(),
});

export interface KernelOptions {
  readonly selfTest: boolean;
  /** Whether to read what `mlxfast tune` stored. */
  readonly tuned: boolean;
  /** The cache to check attention with. Checking 8 bits compiles its kernels. */
  readonly kvBits?: KvBits;
  readonly onPassedOver?: (what: string, reason: string) => void;
}

function untrusted({ device }: NativeBackend, fault: string): EngineError {
  const remedy =
    "Use --backend cpu, and report this message and the output of `mlxfast doctor --backend metal`.";
  return new EngineError(
    "backend_unavailable",
    `${device} ${fault}, so its output could be wrong. ${remedy}`,
  );
}

export class MetalBackend extends NativeBackend {
  declare device: string;
  override readonly ownChecks = fusionChecks(...KV_BITS);
  readonly metal: z.infer<typeof MetalFacts>;
  private readonly current: { choice: Choice };

  constructor(precision: Precision, native: NativeDevice, options: LoweringOptions = { weights: "2bit" }) {
    const current = { choice: defaultChoice(false) };
    super(
      "metal",
      precision,
      native,
      metalLowering(() => current.choice, options),
      options,
    );
    this.current = current;
    this.metal = MetalFacts.parse(native.facts());
  }

  get choice(): Choice {
    return this.current.choice;
  }

  /** Programs that were recorded outside `work` keep their kernels. */
  readonly under: Under = (choice, work) => {
    const before = this.current.choice;
    this.current.choice = choice;
    try {
      return work();
    } finally {
      this.current.choice = before;
    }
  };

  /** The first check that the variants of `families` in `choice` fail, if they fail one. */
  faultOf(
    choice: Choice,
    families: readonly Family[] = FAMILIES,
    kvBits: KvBits = 16,
    headDim?: number,
  ): string | undefined {
    for (const family of families) {
      const failure = this.under(choice, () =>
        this.firstFailure(variantChecks(family, this.under, kvBits, headDim)),
      );
      if (failure) return `${failure} with ${choice[family]}`;
    }
    return undefined;
  }

  /**
   * Takes each stored entry that passes its checks, and for the rest the defaults: with tensor ops if those pass,
   * else without. All but the last have their variants checked even where no self-test is asked for.
   */
  chooseKernels({ selfTest, tuned, kvBits = 16, onPassedOver = () => {} }: KernelOptions): void {
    const whole = selfTest ? [...quickChecks(kvBits), ...fusionChecks(kvBits)] : [];
    const faultOf = (choice: Choice, families = FAMILIES) =>
      this.under(choice, () => this.firstFailure(whole)) ?? this.faultOf(choice, families, kvBits);
    let { noTensorOps } = this.metal;
    const soundDefaults = (): Choice => {
      if (!noTensorOps) {
        const fault = faultOf(defaultChoice(true));
        if (!fault) return defaultChoice(true);
        noTensorOps = `They ${fault}. Please report this message.`;
      }
      const fault = selfTest && faultOf(defaultChoice(false));
      if (fault) throw untrusted(this, fault);
      return defaultChoice(false);
    };

    const { choice: stored, notes } = tuned ? readTuning(this.metal, !noTensorOps) : NO_TUNING;
    for (const note of notes) onPassedOver(...note);
    const families = FAMILIES.filter((family) => stored[family]);
    let choice = { ...defaultChoice(!noTensorOps), ...stored };
    if (families.length === 0 || faultOf(choice)) {
      choice = soundDefaults();
      for (const family of families) {
        const trial = { ...choice, [family]: stored[family] };
        const fault = trial[family] !== choice[family] && faultOf(trial, [family]);
        if (fault) onPassedOver(...entryNote(family, fault));
        else choice = trial;
      }
    }

    this.current.choice = choice;
    const tensorOps = Object.values(choice).some(usesTensorOps);
    this.device = `${this.metal.name} (${tensorOps ? "tensor ops" : "simdgroup"})`;
    if (tensorOps || !this.metal.tensorUnits) return;
    onPassedOver("Metal's tensor ops", noTensorOps ?? "`mlxfast tune` chose other kernels.");
  }

  private firstFailure(cases: readonly Case[]): string | undefined {
    for (const entry of cases) {
      const { name, passed, detail } = examine(entry, this);
      if (!passed) return `failed the self-test "${name}" (${detail})`;
    }
    return undefined;
  }
}
