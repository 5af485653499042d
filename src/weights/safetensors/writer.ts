import { byteLength, describeForm, type Metadata, type TensorSpec } from "./file.ts";

/** The data starts at a multiple of this, plus the skew. */
const ALIGNMENT = 32;

export interface TensorToWrite extends TensorSpec {
  /** The bytes, in order. Each chunk is written before the next is asked for, so a buffer may be reused. */
  chunks(): Iterable<Uint8Array>;
}

export interface WriteOptions {
  readonly metadata?: Metadata;
  /** Bytes by which to misalign the data, as MLX's unpadded headers do. */
  readonly skew?: number;
}

/**
 * The content of a file. The format allows no padding between tensors, so the order does the aligning: those
 * whose size is a multiple of ALIGNMENT come first, in the order given, and the rest follow by falling
 * alignment. Without a skew, every tensor then starts on a multiple of its element size.
 */
export function encodeSafetensors(
  tensors: readonly TensorToWrite[],
  { metadata, skew = 0 }: WriteOptions,
): { readonly bytes: number; chunks(): Iterable<Uint8Array> } {
  const ordered = tensors.toSorted((a, b) => sizeAlignment(b) - sizeAlignment(a));
  const header = encodeHeader(ordered, metadata, skew);
  const bytes = ordered.reduce((sum, tensor) => sum + byteLength(tensor), header.length);
  return { bytes, chunks: () => contents(header, ordered) };
}

function sizeAlignment(tensor: TensorSpec): number {
  const remainder = byteLength(tensor) % ALIGNMENT;
  return remainder === 0 ? ALIGNMENT : remainder & -remainder;
}

function encodeHeader(tensors: readonly TensorSpec[], metadata: Metadata | undefined, skew: number): Buffer {
  const entries = new Map<string, unknown>([["__metadata__", metadata]]);
  let end = 0;
  for (const tensor of tensors) {
    if (entries.has(tensor.name)) throw new Error(`The tensor name ${tensor.name} is already in use.`);
    const begin = end;
    end += byteLength(tensor);
    entries.set(tensor.name, { data_offsets: [begin, end], dtype: tensor.dtype, shape: tensor.shape });
  }
  const json = Buffer.from(JSON.stringify(Object.fromEntries(entries)));
  const dataStart = Math.ceil((8 + json.length - skew) / ALIGNMENT) * ALIGNMENT + skew;
  const header = Buffer.alloc(dataStart, " ");
  header.writeBigUInt64LE(BigInt(dataStart - 8));
  header.set(json, 8);
  return header;
}

function* contents(header: Uint8Array, tensors: readonly TensorToWrite[]): Generator<Uint8Array> {
  yield header;
  for (const tensor of tensors) {
    let given = 0;
    for (const chunk of tensor.chunks()) {
      given += chunk.length;
      yield chunk;
    }
    if (given !== byteLength(tensor)) {
      throw new Error(
        `${tensor.name} gave ${given} bytes, but ${describeForm(tensor)} takes ${byteLength(tensor)}.`,
      );
    }
  }
}
