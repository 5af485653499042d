import type { Backend } from "../../graph/backend.ts";
import { Graph, rowsOf, tensor } from "../../graph/graph.ts";
import type { Rows } from "../../graph/ops.ts";
import type { DeviceBuffer, Tensor } from "../../graph/tensor.ts";

/** Consecutive patches of an image. */
export interface Patches {
  readonly first: number;
  readonly count: number;
}

/** A [patches, width] value that outlasts a program. It takes memory only once a program has to leave it behind. */
export class Carried implements Disposable {
  private buffer: DeviceBuffer | undefined;

  constructor(
    private readonly backend: Backend,
    private readonly patches: number,
    readonly width: number,
  ) {}

  rowsFrom(first: number): Rows {
    const { width } = this;
    this.buffer ??= this.backend.allocate(4 * this.patches * width);
    return { place: { buffer: this.buffer, offset: 0 }, stride: width, column: first * width };
  }

  [Symbol.dispose](): void {
    this.buffer?.[Symbol.dispose]();
  }
}

/** One program of an image's encoding: several stages for all the patches, or one stage for some. */
export class Slice implements Patches {
  readonly g = new Graph();
  private readonly inputs = new Map<Tensor, Float32Array>();
  private readonly written = new Map<Carried, Tensor>();

  constructor(
    readonly first: number,
    readonly count: number,
  ) {}

  input(data: Float32Array, width: number): Tensor {
    const known = this.inputs.entries().find(([, other]) => other === data);
    const x = known?.[0] ?? this.g.input(data.length / width, width);
    this.inputs.set(x, data);
    return x;
  }

  read(value: Carried, { first, count }: Patches = this): Tensor {
    const written = this.written.get(value);
    if (written) return written;
    const x = tensor(count, value.width);
    this.g.copyRows(value.rowsFrom(first), rowsOf(x), count, value.width);
    return x;
  }

  /** The last read of a value, which therefore need not be stored. */
  take(value: Carried, patches: Patches = this): Tensor {
    const x = this.read(value, patches);
    this.written.delete(value);
    return x;
  }

  write(value: Carried, x: Tensor): void {
    this.written.set(value, x);
  }

  /** Runs the program, which stores what was written, and fills `into` from its output if it has one. */
  run(backend: Backend, into: Float32Array): void {
    const { g, first, count } = this;
    for (const [value, x] of this.written) g.copyRows(rowsOf(x), value.rowsFrom(first), count, x.width);
    // Sizes rarely repeat, and recording costs far less than running, so no program is kept.
    using program = backend.compile(g);
    for (const [x, data] of this.inputs) program.write(x, data);
    program.run();
    for (const x of g.outputs) program.read(x, into.subarray(0, x.rows * x.width));
  }
}
