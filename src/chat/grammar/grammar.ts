// JSON-schema output. xgrammar is given no vocabulary and is fed bytes: its tables of tokens take seconds to build
// for a common keyword such as `maxLength`, on the thread that decodes, while most draws need no mask at all.

import type { CompiledGrammar, GrammarCompiler, GrammarMatcher, TokenizerInfo } from "@mlc-ai/web-xgrammar";
import { LRUCache } from "lru-cache";
import { EngineError } from "../../util/errors.ts";
import { byteOf } from "../../weights/byte-level.ts";
import type { Constraint } from "../output/reply-guide.ts";
import { badRequest } from "../request.ts";
import type { Vocabulary } from "../vocabulary.ts";
import { withChoicesApart } from "./choices.ts";
import { EBNF_PART, withBinaryCounts } from "./counts.ts";
import { unusable } from "./output-schema.ts";
import { withRanges } from "./ranges.ts";
import { loadXgrammar, type Xgrammar } from "./xgrammar.ts";

/** The longest run of spaces, so that a model cannot fill its reply with them. */
const LONGEST_GAP = 128;
/** The most tokens that are tried for one mask. Only inside a string do more begin well. Low ids are the commonest. */
const MOST_TRIALS = 4096;
/** Compiling takes time as the square of these. */
const LONGEST_GRAMMAR = 100_000;
export const MOST_RULES = 1000;
/** An ambiguous pattern makes each byte slower than the last. A sound schema takes microseconds for a trial. */
export const ALLOWANCE_MS = 250;
const TRIAL_MS = 0.2;
/** Other replies wait for a draw. With a mask, a sound schema's takes a few tens of milliseconds. */
export const DRAW_MS = 300;
/** The most bytes that are matched between two looks at the clock. */
const STRIDE = 8;
/** Reading the text that a reply continues is paused this often. */
const SLICE_MS = 8;
const CACHED_GRAMMARS = 32;
/** The one token that xgrammar knows. */
const END = 0;

interface Instance {
  readonly xgrammar: Xgrammar;
  readonly tokens: TokenizerInfo;
  readonly compiler: GrammarCompiler;
  readonly compiled: LRUCache<string, CompiledGrammar>;
}

export class Grammars {
  private instance: Instance | undefined;
  private starts: Int32Array | undefined;
  /** Requests take turns, so that none disposes of a grammar that another is about to use. */
  private turn: Promise<unknown> = Promise.resolve();

  constructor(private readonly vocabulary: Vocabulary) {}

  /** Holds an answer that starts with `begun` to `schema`. */
  async constraint(schema: string, begun: string, cacheSalt = ""): Promise<Constraint> {
    const made = this.turn.then(() => this.matcher(schema, JSON.stringify(cacheSalt) + schema));
    this.turn = made.catch(() => {});
    const matcher = await made;
    this.starts ??= startsOf(this.vocabulary);
    const constraint = new SchemaConstraint(matcher, this.vocabulary, this.starts);
    using failing = new DisposableStack();
    failing.use(constraint);
    let resumed = performance.now();
    for (const byte of Buffer.from(begun)) {
      if (!constraint.accept(Uint8Array.of(byte))) {
        throw badRequest(
          "The text to continue does not begin an answer that fits the schema. Change one of the two.",
        );
      }
      if (performance.now() - resumed < SLICE_MS) continue;
      await new Promise(setImmediate);
      resumed = performance.now();
    }
    failing.move();
    return constraint;
  }

  private async matcher(schema: string, key: string): Promise<GrammarMatcher> {
    this.instance ??= await newInstance();
    const { instance } = this;
    const { GrammarMatcher, complaint } = instance.xgrammar;
    try {
      return await GrammarMatcher.createGrammarMatcher(
        instance.compiled.get(key) ?? (await compile(instance, schema, key)),
      );
    } catch (error) {
      this.instance = undefined;
      throw error instanceof EngineError ? error : unusable(`${complaint() || "It is too complex"}.`);
    }
  }
}

async function newInstance(): Promise<Instance> {
  const xgrammar = await loadXgrammar();
  const tokens = await xgrammar.TokenizerInfo.createTokenizerInfo([""], "raw", false, 1, END);
  const compiler = await xgrammar.GrammarCompiler.createGrammarCompiler(tokens, false);
  return {
    xgrammar,
    tokens,
    compiler,
    compiled: new LRUCache({ max: CACHED_GRAMMARS, dispose: (grammar) => grammar.dispose() }),
  };
}

async function compile(
  { xgrammar, tokens, compiler, compiled }: Instance,
  schema: string,
  key: string,
): Promise<CompiledGrammar> {
  const ranged = withRanges(await xgrammar.Testings._jsonSchemaToEBNF(schema, true, -1));
  if (ranged === undefined) throw unusable("No number is within one of its ranges.");
  const source = ranged.length > LONGEST_GRAMMAR ? ranged : withBinaryCounts(withChoicesApart(ranged));
  if (ranged.length > LONGEST_GRAMMAR || rulesIn(source) > MOST_RULES) {
    throw unusable("It has too many properties, choices or counts.");
  }
  const grammar = await xgrammar.Grammar.fromEBNF(source);
  const result = await compiler.compileGrammar(grammar);
  grammar.dispose();
  // Each new matcher calls this, and would never free the copy that it makes.
  result.tokenizerInfo = () => tokens;
  compiled.set(key, result);
  return result;
}

/** What is optional or repeated becomes a rule too, unless it is JSON's own spacing. */
function rulesIn(grammar: string): number {
  const parts = grammar.replaceAll(String.raw`[ \n\t]*`, "").match(EBNF_PART) ?? [];
  return parts.filter((part) => ["\n", "?", "*", "+"].includes(part)).length;
}

/** Each token's first two bytes as one number, or -1 if it has fewer. */
function startsOf({ spellings }: Vocabulary): Int32Array {
  return Int32Array.from(spellings, (text) =>
    text.length < 2 ? -1 : 256 * byteOf(text, 0) + byteOf(text, 1),
  );
}

class SchemaConstraint implements Constraint {
  private gap = 0;
  private lastByte = 0;
  private allowanceMs = ALLOWANCE_MS;
  /** Matching since the last token was taken. */
  private drawMs = 0;

  constructor(
    private readonly matcher: GrammarMatcher,
    private readonly vocabulary: Vocabulary,
    private readonly starts: Int32Array,
  ) {}

  allows(token: number): boolean {
    const { vocabulary, matcher } = this;
    if (vocabulary.stopTokens.includes(token)) {
      const ends = matcher.acceptToken(END);
      if (ends) matcher.rollBack(1);
      return ends;
    }
    if (vocabulary.spellings[token] === "") return false;
    const bytes = vocabulary.bytes(token);
    return !(this.gap >= LONGEST_GAP && isBlank(bytes)) && this.fits(bytes);
  }

  allowed(): Int32Array {
    const fits = (...bytes: number[]) => this.fits(Uint8Array.from(bytes));
    const firsts = Array.from({ length: 256 }, (_, byte) => fits(byte));
    /** By a token's first two bytes: 1 if they may come next, -1 if not, 0 until they are tried. */
    const pairs = new Int8Array(2 ** 16);
    let trials = 0;
    const mask = this.vocabulary.mask((token) => {
      const start = this.starts[token];
      if (start < 0) return this.allows(token);
      if (trials >= MOST_TRIALS || !firsts[start >> 8]) return false;
      pairs[start] ||= fits(start >> 8, start & 255) ? 1 : -1;
      if (pairs[start] < 0) return false;
      trials++;
      return this.allows(token);
    });
    if (mask.every((word) => word === 0)) throw unusable("No text can complete the answer.");
    return mask;
  }

  take(token: number): boolean {
    const bytes = this.vocabulary.bytes(token);
    this.gap = isBlank(bytes) ? this.gap + bytes.length : 0;
    if (!this.accept(bytes))
      throw new EngineError("worker_failure", `The token ${token} does not fit the schema.`);
    this.lastByte = bytes.at(-1) ?? this.lastByte;
    return true;
  }

  [Symbol.dispose](): void {
    this.matcher.dispose();
  }

  accept(bytes: Uint8Array): boolean {
    this.drawMs = 0;
    return this.match(bytes) === Math.ceil(bytes.length / STRIDE);
  }

  private fits(bytes: Uint8Array): boolean {
    const strides = this.match(bytes);
    if (strides > 0) this.matcher.rollBack(strides);
    return strides === Math.ceil(bytes.length / STRIDE);
  }

  /** Returns how many strides were accepted. The binding takes bytes for a string, so one may end in mid-character. */
  private match(bytes: Uint8Array): number {
    if (!bytes.every((byte, i) => mayFollow(i === 0 ? this.lastByte : bytes[i - 1], byte))) return 0;
    let strides = 0;
    for (let at = 0; at < bytes.length; at += STRIDE, strides++) {
      if (this.allowanceMs < 0 || this.drawMs > DRAW_MS)
        throw unusable("It is too slow to match, as an ambiguous pattern is.");
      const start = workedMs();
      const accepted = this.matcher._acceptString(bytes.subarray(at, at + STRIDE) as unknown as string);
      // One long pause may be the garbage collector's.
      const ms = Math.min(ALLOWANCE_MS / 4, workedMs() - start);
      this.allowanceMs = Math.min(ALLOWANCE_MS, this.allowanceMs + TRIAL_MS) - ms;
      this.drawMs += ms;
      if (!accepted) break;
    }
    return strides;
  }
}

/** This thread's own time, so that a busy machine fails no reply. */
function workedMs(): number {
  const { user, system } = process.threadCpuUsage();
  return (user + system) / 1000;
}

function isBlank(bytes: Uint8Array): boolean {
  return bytes.every((byte) => byte <= 0x20);
}

/** xgrammar takes an overlong form or a surrogate for one character, which would be decoded as several. */
function mayFollow(before: number, byte: number): boolean {
  if (before === 0xe0 || before === 0xed) return byte >= 0xa0 === (before === 0xe0);
  if (before === 0xf0 || before === 0xf4) return byte >= 0x90 === (before === 0xf0);
  return byte !== 0xc0 && byte !== 0xc1 && byte < 0xf5;
}
