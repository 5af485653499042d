import type { DeviceBuffer, Region, Rotated, Tensor } from "../tensor.ts";

type ViewType<T> = new (buffer: ArrayBuffer, offset: number) => T;

export class HostBuffer implements DeviceBuffer {
  readonly data: ArrayBuffer;

  constructor(readonly bytes: number) {
    // Whole words, so that it can be viewed as any type.
    this.data = new ArrayBuffer(4 * Math.ceil(bytes / 4));
  }

  [Symbol.dispose](): void {}
}

export function view<T>(type: ViewType<T>, place: DeviceBuffer | Region): T {
  const { buffer, offset } = "offset" in place ? place : { buffer: place, offset: 0 };
  return new type((buffer as HostBuffer).data, offset);
}

/** The tensors of one program. Rotated ones are plain F32 here: the reference rounds no activation. */
export class Values {
  private readonly arrays = new Map<Tensor | Rotated, Float32Array>();

  all(x: Tensor | Rotated): Float32Array {
    const array = this.arrays.get(x) ?? new Float32Array(x.rows * x.width);
    this.arrays.set(x, array);
    return array;
  }

  /** The same memory as integers. */
  words(x: Tensor): Int32Array {
    return new Int32Array(this.all(x).buffer);
  }

  row(x: Tensor | Rotated, row: number): Float32Array {
    return run(this.all(x), row, x.width);
  }
}

/** The `index`-th run of `length` entries. */
export function run<T extends Float32Array | Float16Array | Uint32Array>(
  array: T,
  index: number,
  length: number,
): T {
  return array.subarray(index * length, (index + 1) * length) as T;
}
