// Metal as a back end: which kernels it runs, and what they must pass first.

import { z } from "zod";
import type { Program, ProgramOptions } from "../../graph/backend.ts";
import type { Case } from "../../graph/conformance/case.ts";
import { examine } from "../../graph/conformance/self-test.ts";
import type { Graph } from "../../graph/graph.ts";
import { KV_BITS, type KvBits } from "../../graph/ops.ts";
import type { Precision } from "../../graph/tensor.ts";
import { EngineError, isOutOfMemory } from "../../util/errors.ts";
import type { NativeDevice } from "../library.ts";
import type { LoweringOptions } from "../lowering.ts";
import { NativeBackend } from "../native-backend.ts";
import { fusionChecks, type Under, variantChecks } from "./checks.ts";
import { type Gate, gatesOf } from "./gates.ts";
import { metalLowering } from "./lowering.ts";
import { PassedChecks } from "./passed-checks.ts";
import { entryNote, NO_TUNING, readTuning } from "./tuning-file.ts";
import {
  type Choice,
  defaultsOf,
  FAMILIES,
  type Family,
  familiesAt,
  PLAIN_CHOICE,
  usesTensorOps,
} from "./variants.ts";

const MetalFacts = z.object({
  name: z.string(),
  system: z.string(),
  sourceHash: z.string(),
  tensorUnits: z.boolean(),
  /** Why the host has no tensor kernels: the GPU or the system. */
  noTensorOps: z.string().optional(),
  captures: z.boolean().optional(),
});

/** What a default without tensor ops has over the plain variant, for messages. */
const FORMS: Partial<Record<Family, string>> = { verify: "packed rows", delta: "chunks" };

export interface KernelOptions {
  /** Whether each family of kernels is checked before the first program that uses it. */
  readonly selfTest: boolean;
  /** Whether to read what `mlxfast tune` stored and, in a self-test, to remember what passed. */
  readonly tuned: boolean;
  /** The cache to check a stored choice of attention with. Checking 8 bits compiles its kernels. */
  readonly kvBits?: KvBits;
  readonly onPassedOver?: (what: string, reason: string) => void;
}

export class MetalBackend extends NativeBackend {
  declare device: string;
  readonly metal: z.infer<typeof MetalFacts>;
  /** 512 rows up to 32,768 tokens. At the 27B model's sizes that is 0.2 T multiply-adds in one dispatch. */
  readonly prefillPairs = 2 ** 24;
  private readonly current: { choice: Choice };
  /** The choice that the gates check, whatever `under` says. Without a self-test there is none. */
  private gated: Choice | undefined;
  private readonly openGates = new Map<string, Gate>();
  private onPassedOver: KernelOptions["onPassedOver"];
  private remembered: PassedChecks | undefined;

  constructor(precision: Precision, native: NativeDevice, options: LoweringOptions = { weights: "2bit" }) {
    const current = { choice: PLAIN_CHOICE };
    super(
      "metal",
      precision,
      native,
      { ...metalLowering(() => current.choice, options), checks: fusionChecks(...KV_BITS) },
      options,
    );
    this.current = current;
    this.metal = MetalFacts.parse(native.facts());
  }

  get choice(): Choice {
    return this.current.choice;
  }

  override numerics(): object {
    return { ...super.numerics(), ...this.metal, choice: this.choice };
  }

  override compile(graph: Graph, options?: ProgramOptions): Program {
    for (const gate of graph.ops.flatMap((op, i) => gatesOf(op, graph.ops[i + 1]))) this.pass(gate);
    return super.compile(graph, options);
  }

  /** Writes what the GPU does during `work` as a .gputrace at `path`. */
  capture<T>(path: string, work: () => T): T {
    return this.native.capture(path, work);
  }

  /** Programs that were recorded outside `work` keep their kernels. */
  readonly under: Under = (choice, work) => {
    const before = this.current.choice;
    this.current.choice = { ...before, ...choice };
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
      const failure = this.under({ ...PLAIN_CHOICE, [family]: choice[family] }, () =>
        this.firstFailure(variantChecks(family, this.under, kvBits, headDim)),
      );
      if (failure) return `${failure} with ${choice[family]}`;
    }
    return undefined;
  }

  /**
   * Takes for each kind of work the first that passes its checks: the stored variant, then the defaults. The last
   * resort is the plain one, which is left to its gate.
   */
  chooseKernels({ selfTest, tuned, kvBits = 16, onPassedOver = () => {} }: KernelOptions): void {
    const { name, noTensorOps, tensorUnits } = this.metal;
    this.remembered = selfTest && tuned ? new PassedChecks(this.metal) : undefined;
    const { choice: stored, notes } = tuned ? readTuning(this.metal, !noTensorOps) : NO_TUNING;
    for (const note of notes) onPassedOver(...note);

    const choice = { ...PLAIN_CHOICE };
    let tensorOpsFailed = false;
    for (const family of familiesAt(this.precision)) {
      for (const variant of new Set([stored[family] ?? [], defaultsOf(family, !noTensorOps)].flat())) {
        if (variant === PLAIN_CHOICE[family]) break;
        const fault = this.checkOnce(`${family} ${variant}, ${kvBits}-bit KV`, (checker) =>
          checker.faultOf({ ...PLAIN_CHOICE, [family]: variant }, [family], kvBits),
        );
        if (!fault) {
          choice[family] = variant;
          break;
        }
        tensorOpsFailed ||= usesTensorOps(variant);
        const form = usesTensorOps(variant) ? "tensor ops" : (FORMS[family] ?? "operands in registers");
        if (variant === stored[family]) onPassedOver(...entryNote(family, fault));
        else onPassedOver(`Metal's ${form} for ${family}`, `They ${fault}. Please report this message.`);
      }
    }

    this.current.choice = choice;
    this.gated = selfTest ? choice : undefined;
    this.onPassedOver = onPassedOver;
    const tensorOps = Object.values(choice).some(usesTensorOps);
    this.device = `${name} (${tensorOps ? "tensor ops" : "simdgroup"})`;
    if (tensorUnits && !tensorOps && !tensorOpsFailed)
      onPassedOver("Metal's tensor ops", noTensorOps ?? "`mlxfast tune` chose other kernels.");
  }

  private pass(gate: Gate): void {
    const { name, families, checks } = gate;
    const choice = this.gated;
    if (!choice || this.openGates.has(name)) return;
    const fault = this.checkOnce([name, ...families.map((family) => choice[family])].join(", "), (checker) =>
      checker.under(choice, () => checker.firstFailure(checks(checker.under))),
    );
    if (!fault) {
      this.openGates.set(name, gate);
    } else if (this.leaveTensorOps(families, choice)) {
      this.onPassedOver?.(`Metal's tensor ops for ${name}`, `They ${fault}. Please report this message.`);
      this.pass(gate);
    } else {
      throw new EngineError(
        "backend_unavailable",
        `The ${name} kernels on ${this.device} ${fault}, so their output could be wrong. ` +
          "Use --backend cpu, and report this message and the output of `mlxfast doctor --backend metal`.",
      );
    }
  }

  /**
   * Variants are chosen before a model's head size is known, so a gate may yet find them wrong. They can give way
   * only while no program has them, since a row's bits must not change during a run.
   */
  private leaveTensorOps(families: readonly Family[], choice: Choice): boolean {
    const inUse = [...this.openGates.values()].flatMap((gate) => gate.families);
    const leaving = families.filter((family) => usesTensorOps(choice[family]) && !inUse.includes(family));
    const siblings = Object.fromEntries(leaving.map((family) => [family, defaultsOf(family, false)[0]]));
    this.gated = { ...choice, ...siblings };
    this.current.choice = { ...this.current.choice, ...siblings };
    return leaving.length > 0;
  }

  /** A check may come between two passes of a run, so it has a back end, and so working memory, of its own. */
  private checkOnce(what: string, check: (checker: MetalBackend) => string | undefined): string | undefined {
    const { precision, weights } = this;
    const key = `${what}, ${weights} weights, ${precision}`;
    if (this.remembered?.has(key)) return undefined;
    using checker = new MetalBackend(precision, this.native.retain(), { weights });
    const fault = check(checker);
    if (!fault) this.remembered?.add(key);
    return fault;
  }

  private firstFailure(cases: readonly Case[]): string | undefined {
    for (const entry of cases) {
      const { name, passed, detail, thrown } = examine(entry, this);
      if (isOutOfMemory(thrown)) throw thrown;
      if (!passed) return `failed the self-test "${name}" (${detail})`;
    }
    return undefined;
  }
}
