import { EngineError } from "../../util/errors.ts";
import type { InputFile } from "../../util/files.ts";
import { quote } from "../../util/json-file.ts";
import { MAX_HEADER_BYTES } from "../safetensors/file.ts";
import { damaged } from "./block-file.ts";

export const MAX_TENSORS = 1 << 16;

export const MAX_NAME_BYTES = 256;
export const MAX_DIMENSIONS = 4;
const FIRST_READ_BYTES = 1 << 16;

export class TruncatedHeader extends EngineError {
  constructor({ path, size }: InputFile) {
    super(
      "bad_checkpoint",
      `${path} is truncated: it ends inside its header, after ${size} bytes. Download it again.`,
    );
  }
}

/** Reads a little-endian header from the start of a file, fetching more of it as it goes. */
export class Cursor {
  position = 0;
  private bytes: Buffer = Buffer.alloc(0);

  constructor(private readonly input: InputFile) {}

  /** Moves past `length` bytes and returns what `read` makes of them. */
  next<T>(length: number, read: (bytes: Buffer, at: number) => T): T {
    const at = this.skip(length);
    return read(this.bytes, at);
  }

  /** Beyond 2^53 the value is rounded, and far outside any file. */
  unsigned(width: 1 | 2 | 4 | 8): number {
    const at = this.skip(width);
    if (width < 8) return this.bytes.readUIntLE(at, width);
    return this.bytes.readUInt32LE(at) + 2 ** 32 * this.bytes.readUInt32LE(at + 4);
  }

  /** UTF-8 after its length. */
  text(lengthWidth: 2 | 8): string {
    const at = this.skip(this.unsigned(lengthWidth));
    return this.bytes.toString("utf8", at, this.position);
  }

  /** A key or a tensor's name, which messages may then show as it is. */
  name(lengthWidth: 2 | 8): string {
    const name = this.text(lengthWidth);
    if (name.length <= MAX_NAME_BYTES && /^[ -~]+$/.test(name)) return name;
    const shown = quote(name.slice(0, MAX_NAME_BYTES).replace(/[^ -~]/g, "?"));
    throw this.damaged(`the name ${shown} is not 1 to ${MAX_NAME_BYTES} characters of printable ASCII`);
  }

  /** A number of `things` that must not be over `most`. */
  count(width: 1 | 4 | 8, things: string, most: number): number {
    const count = this.unsigned(width);
    if (count > most) throw this.damaged(`its header declares ${count} ${things}, over the limit of ${most}`);
    return count;
  }

  /** The dimensions of tensor `name` after their number, in the file's order. */
  dimensions(countWidth: 1 | 4, name: string): number[] {
    const length = this.count(countWidth, `dimensions for tensor ${name}`, MAX_DIMENSIONS);
    return length === 0 ? [1] : Array.from({ length }, () => this.unsigned(8));
  }

  /** The first multiple of `alignment` from here on. */
  aligned(alignment: number): number {
    return Math.ceil(this.position / alignment) * alignment;
  }

  damaged(fault: string): EngineError {
    return damaged(this.input.path, fault);
  }

  private skip(length: number): number {
    const at = this.position;
    this.position += length;
    if (this.position > this.bytes.length) this.fetch();
    return at;
  }

  private fetch(): void {
    const { input, position } = this;
    if (position > MAX_HEADER_BYTES)
      throw this.damaged(`its header runs to byte ${position}, over the limit of ${MAX_HEADER_BYTES}`);
    if (position > input.size) throw new TruncatedHeader(input);
    this.bytes = input.read(
      0,
      Math.min(Math.max(4 * position, FIRST_READ_BYTES), MAX_HEADER_BYTES, input.size),
    );
  }
}
