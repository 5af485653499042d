import { readFileSync } from "node:fs";
import type {
  Backend,
  HostArray,
  MatrixSource,
  MemoryUse,
  OpTime,
  Program,
  ProgramOptions,
} from "../graph/backend.ts";
import type { Case } from "../graph/conformance/case.ts";
import type { Graph } from "../graph/graph.ts";
import { planBuffers } from "../graph/plan.ts";
import { AT_ONCE, type Settling } from "../graph/settling.ts";
import type {
  DeviceBuffer,
  HalfMatrix,
  Matrix,
  Phase,
  Precision,
  Region,
  Rotated,
  Tensor,
  WeightLayout,
} from "../graph/tensor.ts";
import type { EngineError } from "../util/errors.ts";
import type { HalfSource } from "../weights/types.ts";
import { HalfLoader } from "./half-loader.ts";
import { type Binding, bind, type Launch, launch } from "./launch.ts";
import type { Address, Facts, NativeDevice, ResolvedLaunch } from "./library.ts";
import type { Lowering, LoweringOptions } from "./lowering.ts";
import { MatrixLoader } from "./matrix-loader.ts";
import { PARAMS } from "./params.ts";

type Value = Tensor | Rotated;

interface NativeBuffer extends DeviceBuffer {
  readonly handle: bigint;
}

/** Working memory, shared by programs that fit in it. */
interface Arena {
  readonly buffer: DeviceBuffer;
  readonly apart: boolean;
  users: number;
}

const PROBE_RUNS = 7;

function isValue(binding: Binding): binding is Value {
  return binding !== undefined && "format" in binding;
}

/** A back end made of a native library and the lowering for its kernels. */
export class NativeBackend implements Backend {
  readonly device: string;
  readonly prefillRows: number;
  readonly settling: Settling;
  readonly queues: boolean;
  readonly weights: WeightLayout;
  readonly writeFile: Backend["writeFile"];
  readonly repackDense: Backend["repackDense"];
  readonly lazy: boolean = false;
  /** What `doctor` checks beyond the shared suite. */
  readonly ownChecks: readonly Case[];
  private readonly buffers = new Set<DeviceBuffer>();
  private readonly programs = new Set<Program>();
  private readonly loader: MatrixLoader;
  private readonly halfLoader: HalfLoader;
  private readonly arenas = new Set<Arena>();
  private readonly buildsGraphs: boolean;
  private allocated = 0;
  private peak = 0;
  private closed = false;

  constructor(
    readonly name: string,
    readonly precision: Precision,
    protected readonly native: NativeDevice,
    protected readonly lowering: Lowering,
    { weights }: LoweringOptions = { weights: "2bit" },
  ) {
    this.weights = weights;
    this.queues = name !== "cpu";
    const facts = native.facts();
    this.device = `${facts.name} (${facts.kernels})`;
    this.ownChecks = lowering.checks ?? [];
    this.prefillRows = lowering.prefillRows;
    this.settling = lowering.settling ?? AT_ONCE;
    this.buildsGraphs = facts.buildsGraphs === true;
    if (facts.readsFiles)
      this.writeFile = (to, from, bytes) => native.writeFile(this.address(to, bytes), from, bytes);
    const run = (only: Launch): void => this.launch(only);
    const { affine } = lowering;
    if (affine)
      this.repackDense = (from, bits) => {
        const to = {
          ...from,
          bits,
          scaleBias: undefined,
          data: this.allocate(affine.bytes({ ...from, bits })),
        };
        run(affine.repack(from, to));
        return to;
      };
    this.loader = new MatrixLoader(this, lowering, run);
    this.halfLoader = new HalfLoader(this, lowering, run);
  }

  bucket(rows: number, phase: Phase): number {
    return this.lowering.bucket(rows, phase);
  }

  prefillMatchesDecode(headDim: number): boolean {
    return this.lowering.prefillMatchesDecode?.(headDim) ?? false;
  }

  allocate(bytes: number): DeviceBuffer {
    const buffer: NativeBuffer = {
      bytes,
      handle: this.native.createBuffer(bytes),
      [Symbol.dispose]: () => {
        if (!this.buffers.delete(buffer)) return;
        this.native.destroyBuffer(buffer.handle);
        this.allocated -= bytes;
      },
    };
    this.buffers.add(buffer);
    this.allocated += bytes;
    this.peak = Math.max(this.peak, this.allocated);
    return buffer;
  }

  write(to: Region, data: HostArray): void {
    this.native.write(this.address(to, data.byteLength), data);
  }

  read<T extends HostArray>(from: Region, into: T): T {
    this.native.read(this.address(from, into.byteLength), into);
    return into;
  }

  copy(from: Region, to: Region, bytes: number): void {
    this.native.copy(this.address(from, bytes), this.address(to, bytes), bytes);
  }

  loadMatrix(source: MatrixSource): Matrix {
    return this.loader.load(source);
  }

  loadHalfMatrix(source: MatrixSource<HalfSource>): HalfMatrix {
    return this.halfLoader.load(source);
  }

  compile(graph: Graph, { apart = false, once = false }: ProgramOptions = {}): Program {
    const lowered = this.lowering.lower(graph.ops, graph.outputs);
    const launches = lowered.flatMap((entry) => entry.launches);
    const uses = [graph.inputs, ...launches.map(({ bindings }) => bindings.filter(isValue)), graph.outputs];
    const plan = planBuffers<Value>(uses, (x) =>
      x.format === "rotated" ? this.lowering.rotatedBytes(x) : 4 * x.rows * x.width,
    );

    using onFailure = new DisposableStack();
    const arena = this.takeArena(plan.bytes, apart);
    onFailure.defer(() => this.releaseArena(arena));
    const place = (x: Value, row = 0): Region => ({
      buffer: arena.buffer,
      offset: (plan.offsets.get(x) as number) + 4 * row * x.width,
    });
    const handle = this.native.createProgram(
      launches.map((entry) =>
        this.resolve(entry, (binding) => (isValue(binding) ? place(binding) : binding)),
      ),
      once && this.buildsGraphs,
    );
    onFailure.move();

    // Metal reports a failure once, and perhaps to another caller, such as the disk cache, while this is in flight.
    let queued: { readonly after: EngineError | undefined } | undefined;
    const checkRan = (): void => {
      const [since, { lastFailure }] = [queued, this.native];
      queued = undefined;
      if (since && lastFailure !== since.after) throw lastFailure;
    };
    const program: Program = {
      launches: launches.length,
      write: (input, data, firstRow) => this.write(place(input, firstRow), data),
      submit: () => {
        this.native.submit(handle);
        queued = { after: this.native.lastFailure };
      },
      wait: () => {
        checkRan();
        this.native.wait();
      },
      run: () => this.native.run(handle),
      profile: (): OpTime[] => {
        const times = this.native.profile(handle, launches.length);
        let next = 0;
        return lowered.map(({ op, launches }) => {
          const dispatches = launches.map(({ kernel }) => ({ kernel, milliseconds: times[next++] }));
          return {
            op,
            dispatches,
            milliseconds: dispatches.reduce((sum, each) => sum + each.milliseconds, 0),
          };
        });
      },
      read: (output, into, firstRow) => {
        checkRan();
        return this.read(place(output, firstRow), into);
      },
      keep: (output, row, to) => this.copy(place(output, row), to, 4 * output.width),
      [Symbol.dispose]: () => {
        if (!this.programs.delete(program)) return;
        this.native.destroyProgram(handle);
        this.releaseArena(arena);
      },
    };
    this.programs.add(program);
    return program;
  }

  facts(): Facts {
    return this.native.facts();
  }

  /** All of this back end that can change a result's bits. The CPU's threads cannot. */
  numerics(): object {
    const { name, precision, weights, device, native } = this;
    const library = Bun.hash.xxHash3(readFileSync(native.path)).toString(16);
    const { units, driver } = native.facts();
    return { name, precision, weights, device, library, driver, units: name === "cpu" ? 0 : units };
  }

  memory(): MemoryUse {
    const { allocated, peak, native } = this;
    // Asking the driver is slow, and the engine reads `allocated` after every step.
    return {
      allocated,
      peak,
      get device() {
        return native.facts().usedBytes;
      },
      get capacity() {
        return native.facts().totalBytes;
      },
    };
  }

  /** Bytes a second at which the device reads a buffer of `bytes` of noise: the best of several runs. */
  readBandwidth(bytes: number): number {
    const noise = crypto.getRandomValues(new Uint8Array(65536));
    const kibibytes = Math.floor(bytes / 1024);
    using data = this.allocate(Math.max(bytes, noise.length));
    using sink = this.allocate(4);
    this.write({ buffer: data, offset: 0 }, noise);
    for (let filled = noise.length; filled < bytes; filled *= 2) {
      this.copy(
        { buffer: data, offset: 0 },
        { buffer: data, offset: filled },
        Math.min(filled, bytes - filled),
      );
    }
    const bound = bind(PARAMS.Probe, { data, sink, kibibytes });
    const times = this.once(launch("probe", bound, this.lowering.probeShape(kibibytes)), (program) =>
      Array.from({ length: PROBE_RUNS }, () => this.native.profile(program, 1)[0]),
    );
    return (1024 * kibibytes) / (Math.min(...times) / 1000);
  }

  [Symbol.dispose](): void {
    if (this.closed) return;
    this.closed = true;
    for (const owned of [...this.programs, ...this.buffers]) owned[Symbol.dispose]();
    this.native[Symbol.dispose]();
  }

  /** Runs one launch on persistent buffers. */
  protected launch(only: Launch): void {
    this.once(only, (program) => this.native.run(program));
  }

  /** Records one launch on persistent buffers, for as long as `use` runs. */
  private once<T>(only: Launch, use: (program: bigint) => T): T {
    const program = this.native.createProgram([this.resolve(only, (binding) => binding as Region)]);
    try {
      return use(program);
    } finally {
      this.native.destroyProgram(program);
    }
  }

  protected resolve(entry: Launch, locate: (binding: Binding) => Exclude<Binding, Value>): ResolvedLaunch {
    const bindings = entry.bindings.map(locate).map((place) => {
      if (place === undefined) return { handle: 0n, offset: 0 };
      return this.address("offset" in place ? place : { buffer: place, offset: 0 }, 0);
    });
    return { ...entry, bindings };
  }

  private address({ buffer, offset }: Region, bytes: number): Address {
    if (!this.buffers.has(buffer)) throw new RangeError("The buffer is disposed, or is another back end's.");
    if (!(Number.isInteger(offset) && offset >= 0 && offset + bytes <= buffer.bytes)) {
      throw new RangeError(`Bytes ${offset} to ${offset + bytes} are outside a buffer of ${buffer.bytes}.`);
    }
    return { handle: (buffer as NativeBuffer).handle, offset };
  }

  private takeArena(bytes: number, apart: boolean): Arena {
    const fitting = [...this.arenas].findLast((each) => each.apart === apart && each.buffer.bytes >= bytes);
    const arena = fitting ?? { buffer: this.allocate(bytes), apart, users: 0 };
    this.arenas.add(arena);
    arena.users++;
    return arena;
  }

  private releaseArena(arena: Arena): void {
    if (--arena.users > 0) return;
    arena.buffer[Symbol.dispose]();
    this.arenas.delete(arena);
  }
}
