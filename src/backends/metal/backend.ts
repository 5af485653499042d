// Metal as a back end: which kernels it runs, and what they must pass first.

import { z } from "zod";
import type { Case } from "../../conformance/case.ts";
import { examine, quickChecks } from "../../conformance/self-test.ts";
import { EngineError } from "../../errors.ts";
import { KV_BITS, type KvBits } from "../../graph/ops.ts";
import type { Precision } from "../../graph/tensor.ts";
import type { NativeDevice } from "../library.ts";
import type { LoweringOptions } from "../lowering.ts";
import { NativeBackend } from "../native-backend.ts";
import { fusionChecks, type Under, variantChecks } from "./checks.ts";
import { metalLowering } from "./lowering.ts";
import { readTuning } from "./tuning-file.ts";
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
  faultOf(choice: Choice, families: readonly Family[] = FAMILIES, kvBits: KvBits = 16): string | undefined {
    for (const family of families) {
      const failure = this.under(choice, () => this.firstFailure(variantChecks(family, this.under, kvBits)));
      if (failure) return `${failure} with ${choice[family]}`;
    }
    return undefined;
  }

  /**
   * Takes the first that passes its checks: the stored tuning, the defaults with tensor ops, the defaults
   * without. The first two have their variants checked even where no self-test is asked for.
   */
  chooseKernels({ selfTest, tuned, kvBits = 16, onPassedOver = () => {} }: KernelOptions): void {
    const whole = selfTest ? [...quickChecks(kvBits), ...fusionChecks(kvBits)] : [];
    const faultOf = (choice: Choice) =>
      this.under(choice, () => this.firstFailure(whole)) ?? this.faultOf(choice, FAMILIES, kvBits);
    let { noTensorOps } = this.metal;
    let { choice, problem } = tuned ? readTuning(this.metal, !noTensorOps) : {};
    const storedFault = choice && faultOf(choice);
    if (storedFault) [choice, problem] = [undefined, `It ${storedFault}. Run \`mlxfast tune\` again.`];
    if (!choice && !noTensorOps) {
      const fault = faultOf(defaultChoice(true));
      if (fault) noTensorOps = `They ${fault}. Please report this message.`;
      else choice = defaultChoice(true);
    }
    const lastFault = !choice && selfTest && faultOf(defaultChoice(false));
    if (lastFault) throw untrusted(this, lastFault);

    this.current.choice = choice ?? defaultChoice(false);
    const tensorOps = Object.values(this.choice).some(usesTensorOps);
    this.device = `${this.metal.name} (${tensorOps ? "tensor ops" : "simdgroup"})`;
    if (problem) onPassedOver("the stored tuning", problem);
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
