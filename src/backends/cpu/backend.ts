import { type MatrixSource, type Program, type ProgramOptions, shapeOf } from "../../graph/backend.ts";
import type { Graph } from "../../graph/graph.ts";
import type { HalfMatrix, Precision } from "../../graph/tensor.ts";
import type { HalfSource } from "../../weights/types.ts";
import type { NativeDevice } from "../library.ts";
import type { LoweringOptions } from "../lowering.ts";
import { NativeBackend } from "../native-backend.ts";
import { HalfFiles, type StoredHalfSource } from "./half-files.ts";
import { cpuLowering } from "./lowering.ts";
import { tableGainOf } from "./tables.ts";

/** The CPU's kernels can read a checkpoint's files themselves, so its 16-bit weights need no staging area. */
export class CpuBackend extends NativeBackend {
  private readonly files = new HalfFiles(this, this.lowering, (fetch) => this.launch(fetch));

  constructor(
    precision: Precision,
    native: NativeDevice,
    layout: LoweringOptions,
    override readonly lazy: boolean,
    tableGain?: number,
  ) {
    const facts = native.facts();
    // AMX is far faster than any table.
    const gain = (): number => tableGain ?? (facts.amx ? 0 : tableGainOf(native, facts.kernels));
    super("cpu", precision, native, cpuLowering(facts, precision, gain), layout);
  }

  override loadHalfMatrix(source: MatrixSource<HalfSource>): HalfMatrix {
    return shapeOf(source).parts.every(({ stored }) => stored)
      ? this.files.open(source as MatrixSource<StoredHalfSource>, this.lazy)
      : super.loadHalfMatrix(source);
  }

  override compile(graph: Graph, options?: ProgramOptions): Program {
    const program = super.compile(graph, options);
    if (!this.lazy) return program;
    return {
      ...program,
      submit: () => this.files.during(graph.ops, program.run),
      run: () => this.files.during(graph.ops, program.run),
      profile: () => this.files.during(graph.ops, program.profile),
    };
  }
}
