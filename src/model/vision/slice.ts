import type { Backend, HostArray } from "../../graph/backend.ts";
import { Graph, rowsOf, tensor } from "../../graph/graph.ts";
import type { Rows } from "../../graph/ops.ts";
import type { DeviceBuffer, Tensor } from "../../graph/tensor.ts";

/** Consecutive patches of an image. */
export interface Patches {
  readonly first: number;
  readonly count: number;
}

/** A matrix of zeros, but for `values`. A place is row * width + column, or -1 for none. */
export interface Sparse {
  readonly width: number;
  readonly places: Int32Array;
  readonly values: Float32Array;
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
  private readonly inputs = new Map<Tensor, Iterable<HostArray>>();
  private readonly wholeInputs = new Map<HostArray, Tensor>();
  private readonly written = new Map<Carried, Tensor>();

  constructor(
    readonly first: number,
    readonly count: number,
  ) {}

  input(data: HostArray, width: number): Tensor {
    const x = this.wholeInputs.get(data) ?? this.streamed([data], width, data.length / width);
    this.wholeInputs.set(data, x);
    return x;
  }

  /** An input in pieces of whole rows. Each is uploaded before the next is asked for. */
  streamed(pieces: Iterable<HostArray>, width: number, rows = this.count): Tensor {
    const x = this.g.input(rows, width);
    this.inputs.set(x, pieces);
    return x;
  }

  /** Writes out a sparse matrix on the device. */
  scattered({ width, places, values }: Sparse): Tensor {
    const { g, count } = this;
    const x = tensor(count, width);
    g.copyRows({ ...rowsOf(this.input(new Float32Array(width), width)), stride: 0 }, rowsOf(x), count, width);
    const cells = { ...rowsOf(x), stride: 1, indices: this.input(places, 1) };
    g.copyRows(rowsOf(this.input(values, 1)), cells, values.length, 1);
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

  /**
   * Runs the program, which stores what was written, and fills `into` from its output if it has one.
   * `meanwhile` is called while a GPU works.
   */
  run(backend: Backend, into: Float32Array, meanwhile: () => void): void {
    const { g, first, count } = this;
    for (const [value, x] of this.written) g.copyRows(rowsOf(x), value.rowsFrom(first), count, x.width);
    // Sizes rarely repeat, and recording costs far less than running, so no program is kept.
    using program = backend.compile(g, { once: true });
    for (const [x, pieces] of this.inputs) {
      let row = 0;
      for (const piece of pieces) {
        program.write(x, piece, row);
        row += piece.length / x.width;
      }
    }
    program.submit();
    meanwhile();
    program.wait();
    for (const x of g.outputs) program.read(x, into.subarray(0, x.rows * x.width));
  }
}
