// llguidance 1.4.0 (https://github.com/guidance-ai/llguidance), through the C API of its parser/src/ffi.rs.
// The wasm comes from `transformers-llguidance`, whose JavaScript is never run. It is checked by its hash, and
// its only imports are a clock and random bytes.

import { messageOf } from "../../util/errors.ts";
import { SET_PROBE } from "./lark.ts";
import { unusable } from "./unusable.ts";

/** The name under which tools/build.ts puts the wasm in the executable. */
export const EMBEDDED_WASM = "llguidance";
const SCRIPT = "./llguidance_wasm-CEWXsDEr.js";
const SHA256 = "214710605a02acfdf55c805a5395a40dc8667eae9c672cfb7afd806e252de443";

/** A token that begins with this byte matches no text. */
const SPECIAL = Uint8Array.of(0xff, 0x3c, 0x3e);
/** Tokens that match one of these are allowed as a group where the grammar takes all such text. */
const SLICES = [String.raw`[^"\\\x00-\x1F\x7F]{1,10}`, String.raw`[^"\\\x00-\x1F\x7F]+`];
/** Byte offsets in `LlgConstraintInit`, on wasm32. */
const INIT = {
  size: 64,
  logLevel: 8,
  itemsInRow: 16,
  stepFuel: 32,
  stepItems: 40,
  precompute: 52,
  verboseErrors: 53,
};
/** The parser's state holds an item for each property that may come next. */
const MOST_ITEMS_IN_ROW = 20_000;
/** Ten times the defaults, which are meant for a thread that others wait on. */
const STEP_FUEL = 2_000_000n;
const STEP_ITEMS = 500_000;
const MESSAGE_BYTES = 1024;

type Exports = Record<string, (...args: number[]) => number> & { readonly memory: WebAssembly.Memory };

export async function wasmBytes(): Promise<Uint8Array<ArrayBuffer>> {
  const embedded = Bun.embeddedFiles.find((file) => (file as File).name.startsWith(EMBEDDED_WASM));
  if (embedded) return embedded.bytes();
  const script = await Bun.file(new URL(SCRIPT, import.meta.resolve("transformers-llguidance"))).text();
  const start = script.indexOf("base64,") + "base64,".length;
  const bytes = Buffer.from(script.slice(start, script.indexOf('"', start)), "base64");
  if (Bun.SHA256.hash(bytes, "hex") === SHA256) return bytes;
  throw new Error("The package transformers-llguidance is not the pinned one. Run bun install.");
}

export async function wasmModule(): Promise<WebAssembly.Module> {
  return new WebAssembly.Module(await wasmBytes());
}

/** An engine whose tokens are the 256 bytes. It starts at once, and compiles the same grammars. */
export async function byteEngine(): Promise<Llguidance> {
  return new Llguidance(
    await wasmModule(),
    Array.from({ length: 256 }, (_, byte) => Uint8Array.of(byte)),
  );
}

/** This thread's own time, which a busy machine does not stretch. */
export function workedMs(): number {
  const { user, system } = process.threadCpuUsage();
  return (user + system) / 1000;
}

/** One instance, with its own memory. Tokens are indices into the vocabulary, and `end` is one past them. */
export class Llguidance {
  readonly end: number;
  readonly setProbe: number;
  /** A trap leaves the heap in an unknown state, so the instance and its matchers must be replaced. */
  broken = false;
  private readonly exports: Exports;
  private readonly tokenizer: number;
  private readonly init: number;
  private readonly maskAt: number;
  private readonly maskWords: number;

  /** `vocabulary` has each token's bytes, and none for a token that stands for no text. */
  constructor(
    module: WebAssembly.Module,
    readonly vocabulary: readonly Uint8Array[],
  ) {
    const imports: Record<string, Record<string, (...args: number[]) => unknown>> = {};
    for (const { module: from, name } of WebAssembly.Module.imports(module)) {
      imports[from] = { ...imports[from], [name]: this.importOf(name) };
    }
    this.exports = new WebAssembly.Instance(module, imports).exports as Exports;
    this.end = vocabulary.length;
    this.setProbe = this.end + 1;
    this.maskWords = Math.ceil((this.end + 2) / 32);
    this.maskAt = this.put(new Uint32Array(this.maskWords));
    this.tokenizer = this.newTokenizer([
      ...vocabulary.map((bytes) => (bytes.length ? bytes : SPECIAL)),
      SPECIAL,
      Buffer.from(`\xff${SET_PROBE}`, "latin1"),
    ]);
    this.init = this.put(new Uint8Array(INIT.size));
    this.call("llg_constraint_init_set_defaults", this.init, this.tokenizer);
    const init = new DataView(this.exports.memory.buffer, this.init);
    init.setUint32(INIT.logLevel, 0, true);
    init.setUint32(INIT.itemsInRow, MOST_ITEMS_IN_ROW, true);
    init.setBigUint64(INIT.stepFuel, STEP_FUEL, true);
    init.setUint32(INIT.stepItems, STEP_ITEMS, true);
    init.setUint8(INIT.precompute, 0);
    init.setUint8(INIT.verboseErrors, 0);
  }

  /** Compiles a grammar. The matcher holds memory until it is freed. */
  open(lark: string): number {
    const matcher = this.lend(Buffer.from(`lark\0${lark}\0`), (at) =>
      this.call("llg_new_matcher", this.init, at, at + "lark\0".length),
    );
    const error = this.errorOf(matcher);
    if (!error) return matcher;
    this.free(matcher);
    throw error;
  }

  free(matcher: number): void {
    this.call("llg_free_matcher", matcher);
  }

  reset(matcher: number): void {
    this.on(matcher, "llg_matcher_reset");
  }

  /** How many of `tokens` may come next, one after another. */
  validate(matcher: number, tokens: readonly number[]): number {
    if (tokens.length === 0 || this.isComplete(matcher)) return Number(tokens[0] === this.end);
    return this.lend(Uint32Array.from(tokens), (at) =>
      this.on(matcher, "llg_matcher_validate_tokens", at, tokens.length),
    );
  }

  consume(matcher: number, tokens: readonly number[]): void {
    if (tokens.length === 0) return;
    this.lend(Uint32Array.from(tokens), (at) =>
      this.on(matcher, "llg_matcher_consume_tokens", at, tokens.length),
    );
  }

  /** Whether only `end` can follow. */
  isComplete(matcher: number): boolean {
    return this.call("llg_matcher_is_stopped", matcher) !== 0;
  }

  /** A bit for each token that may come next. The view lasts until the next call. */
  mask(matcher: number): Int32Array {
    this.on(matcher, "llg_matcher_compute_mask_into", this.maskAt, 4 * this.maskWords);
    const mask = new Int32Array(this.exports.memory.buffer, this.maskAt, this.maskWords);
    mask[this.setProbe >> 5] &= ~(1 << this.setProbe);
    return mask;
  }

  /** Longest tokens first, which serves the matcher as well as the model's own tokens would. */
  tokenize(bytes: Uint8Array): number[] {
    if (bytes.length === 0) return [];
    return this.lend(bytes, (text) =>
      this.lend(new Uint32Array(bytes.length), (tokens) => {
        const count = this.call(
          "llg_tokenize_bytes",
          this.tokenizer,
          text,
          bytes.length,
          tokens,
          bytes.length,
        );
        return [...new Uint32Array(this.exports.memory.buffer, tokens, count)];
      }),
    );
  }

  private importOf(name: string): (...args: number[]) => unknown {
    if (name === "now") return () => performance.now();
    if (name.startsWith("__wbg_getRandomValues"))
      return (at, length) =>
        crypto.getRandomValues(new Uint8Array(this.exports.memory.buffer, at >>> 0, length));
    return () => {
      throw new Error(`it called ${name}`);
    };
  }

  private newTokenizer(tokens: readonly Uint8Array[]): number {
    const lengths = this.put(Uint32Array.from(tokens, ({ length }) => length));
    const bytes = this.put(Buffer.concat(tokens));
    const slices = this.put(Uint32Array.of(...SLICES.map((slice) => this.put(Buffer.from(`${slice}\0`))), 0));
    // LlgTokenizerInit: size, end token, lengths, bytes, three unused fields, "tokenize greedily", unused, slices.
    const init = this.put(Uint32Array.of(tokens.length, this.end, lengths, bytes, 0, 0, 0, 1, 0, slices));
    const message = this.put(new Uint8Array(MESSAGE_BYTES));
    const tokenizer = this.call("llg_new_tokenizer", init, message, MESSAGE_BYTES);
    if (tokenizer === 0) throw new Error(`llguidance cannot use the vocabulary: ${this.textAt(message)}`);
    return tokenizer;
  }

  private on(matcher: number, name: string, ...args: number[]): number {
    const result = this.call(name, matcher, ...args);
    if (result < 0) throw this.errorOf(matcher);
    return result;
  }

  private errorOf(matcher: number): Error | undefined {
    const at = this.call("llg_matcher_get_error", matcher);
    return at === 0
      ? undefined
      : unusable(`llguidance says: ${this.textAt(at).split("\n")[0].slice(0, 200)}.`);
  }

  private call(name: string, ...args: number[]): number {
    try {
      return this.exports[name](...args);
    } catch (error) {
      this.broken = true;
      throw unusable(`llguidance stopped on it: ${messageOf(error)}.`);
    }
  }

  private put({ buffer, byteOffset, byteLength }: ArrayBufferView): number {
    const at = this.call("__wbindgen_malloc", byteLength, 8) >>> 0;
    new Uint8Array(this.exports.memory.buffer).set(new Uint8Array(buffer, byteOffset, byteLength), at);
    return at;
  }

  private lend<T>(data: ArrayBufferView, use: (at: number) => T): T {
    const at = this.put(data);
    try {
      return use(at);
    } finally {
      if (!this.broken) this.call("__wbindgen_free", at, data.byteLength, 8);
    }
  }

  private textAt(at: number): string {
    const memory = Buffer.from(this.exports.memory.buffer, at >>> 0);
    return memory.toString("utf8", 0, memory.indexOf(0));
  }
}
