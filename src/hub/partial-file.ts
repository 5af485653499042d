import {
  closeSync,
  constants,
  fsyncSync,
  ftruncateSync,
  mkdirSync,
  openSync,
  renameSync,
  rmSync,
  writeSync,
} from "node:fs";
import { dirname } from "node:path";
import { bytesOf, InputFile } from "../util/files.ts";
import type { Pin } from "./pins.ts";
import { sizeOf } from "./pins.ts";

const MAX_PIECES = 64;
const MIN_PIECE_BYTES = 4 << 20;

/** The bytes of a piece that are still to come. */
export interface Gap {
  readonly start: number;
  readonly end: number;
}

function pieceBytes(bytes: number): number {
  return Math.max(MIN_PIECE_BYTES, Math.ceil(bytes / MAX_PIECES));
}

/** Named for the content, so that one left under another pin is never taken up. */
export function partialPath(destination: string, { sha256 }: Pin): string {
  return `${dirname(destination)}/.${sha256}.mlxfast-partial`;
}

/** How much of each piece an earlier run stored. A journal that makes no sense counts as empty. */
function readJournal(path: string, bytes: number): Float64Array {
  const piece = pieceBytes(bytes);
  const filled = new Float64Array(Math.ceil(bytes / piece));
  if (sizeOf(path) !== bytes + filled.byteLength) return filled;
  using file = new InputFile(path, "io_failure");
  file.readInto(bytes, bytesOf(filled));
  const sound = filled.every(
    (n, i) => Number.isInteger(n) && n >= 0 && n <= Math.min(piece, bytes - i * piece),
  );
  return sound ? filled : filled.fill(0);
}

/** The bytes that a download to `destination` would not have to fetch again. */
export function resumableBytes(destination: string, pin: Pin): number {
  return readJournal(partialPath(destination, pin), pin.bytes).reduce((sum, count) => sum + count, 0);
}

/**
 * A download in progress, in pieces that fill side by side. After the content lies a journal of how far each
 * piece has come, written after the bytes that it counts, so a process killed at any moment can resume.
 */
export class PartialFile implements Disposable {
  readonly path: string;
  private readonly piece: number;
  private readonly filled: Float64Array;
  private readonly descriptor: number;

  constructor(
    private readonly destination: string,
    readonly pin: Pin,
  ) {
    this.path = partialPath(destination, pin);
    this.piece = pieceBytes(pin.bytes);
    this.filled = readJournal(this.path, pin.bytes);
    mkdirSync(dirname(destination), { recursive: true });
    this.descriptor = openSync(this.path, constants.O_RDWR | constants.O_CREAT | constants.O_NOFOLLOW, 0o644);
  }

  get stored(): number {
    return this.filled.reduce((sum, count) => sum + count, 0);
  }

  /** The pieces that are not full. */
  missing(): number[] {
    return [...this.filled.keys()].filter((index) => this.gap(index));
  }

  gap(index: number): Gap | undefined {
    const start = index * this.piece + this.filled[index];
    const end = Math.min((index + 1) * this.piece, this.pin.bytes);
    return start < end ? { start, end } : undefined;
  }

  /** `position` must not lie beyond the start of its piece's gap. */
  write(position: number, chunk: Uint8Array): void {
    this.writeAt(position, chunk);
    const end = position + chunk.length;
    for (let index = Math.floor(position / this.piece); index * this.piece < end; index++) {
      this.filled[index] = Math.max(this.filled[index], Math.min(end - index * this.piece, this.piece));
    }
    this.writeAt(this.pin.bytes, bytesOf(this.filled));
  }

  clear(): void {
    this.filled.fill(0);
    ftruncateSync(this.descriptor, 0);
  }

  /** Gives the file its real name. The caller has checked the content. */
  finish(): void {
    fsyncSync(this.descriptor);
    ftruncateSync(this.descriptor, this.pin.bytes);
    renameSync(this.path, this.destination);
  }

  [Symbol.dispose](): void {
    closeSync(this.descriptor);
    if (this.stored === 0) rmSync(this.path, { force: true });
  }

  private writeAt(position: number, bytes: Uint8Array): void {
    for (let done = 0; done < bytes.length; ) {
      done += writeSync(this.descriptor, bytes, done, bytes.length - done, position + done);
    }
  }
}
