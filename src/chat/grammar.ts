// JSON-schema output, by xgrammar.

import type { CompiledGrammar, GrammarCompiler, GrammarMatcher } from "@mlc-ai/web-xgrammar";
import { BoundedCache } from "./bounded-cache.ts";
import type { Constraint } from "./reply-guide.ts";
import { badRequest } from "./request.ts";
import type { Vocabulary } from "./vocabulary.ts";
import { loadXgrammar, type Xgrammar } from "./xgrammar.ts";

/** The most spaces between two parts of the JSON, so that a model cannot fill its reply with them. */
const LONGEST_GAP = 32;
const CACHED_GRAMMARS = 16;

interface Compiler {
  readonly xgrammar: Xgrammar;
  readonly compiler: GrammarCompiler;
}

export class Grammars {
  private compiler: Promise<Compiler> | undefined;
  private readonly compiled = new BoundedCache<CompiledGrammar>(CACHED_GRAMMARS, (grammar) =>
    grammar.dispose(),
  );

  constructor(private readonly vocabulary: Vocabulary) {}

  /** Holds an answer that starts with `begun` to `schema`. */
  async constraint(schema: string, begun: string): Promise<Constraint> {
    this.compiler ??= this.loadCompiler();
    const { xgrammar, compiler } = await this.compiler;
    let grammar = this.compiled.get(schema);
    if (!grammar) {
      grammar = await compiler.compileJSONSchema(schema, true, -1, undefined, true, LONGEST_GAP).catch(() => {
        this.compiler = undefined;
        throw badRequest(`The schema cannot be used. ${xgrammar.complaint()}`);
      });
      this.compiled.set(schema, grammar, 1);
    }
    const matcher = await xgrammar.GrammarMatcher.createGrammarMatcher(grammar);
    const constraint = matching(matcher, this.vocabulary);
    if (begun === "" || matcher._acceptString(begun)) return constraint;
    constraint[Symbol.dispose]();
    throw badRequest(
      "The text to continue does not begin an answer that fits the schema. Change one of the two.",
    );
  }

  private async loadCompiler(): Promise<Compiler> {
    const xgrammar = await loadXgrammar();
    const { spellings, stopTokens } = this.vocabulary;
    const { TokenizerInfo, GrammarCompiler } = xgrammar;
    const tokens = await TokenizerInfo.createTokenizerInfo(spellings, "byte_level", false, spellings.length, [
      ...stopTokens,
    ]);
    return { xgrammar, compiler: await GrammarCompiler.createGrammarCompiler(tokens, false) };
  }
}

/** The part of the matcher's wasm object that `getNextTokenBitmask` wraps, which is async for no need of its own. */
interface MatcherHandle {
  GetNextTokenBitmask(vocab: number): { get(word: number): number; delete(): void };
}

function matching(matcher: GrammarMatcher, { spellings, stopTokens }: Vocabulary): Constraint {
  return {
    allows(token) {
      if (spellings[token] === "" && !stopTokens.includes(token)) return false;
      const fits = matcher.acceptToken(token);
      if (fits) matcher.rollBack(1);
      return fits;
    },
    allowed() {
      const words = (matcher as unknown as { handle: MatcherHandle }).handle.GetNextTokenBitmask(
        spellings.length,
      );
      const mask = Int32Array.from({ length: Math.ceil(spellings.length / 32) }, (_, word) =>
        words.get(word),
      );
      words.delete();
      return mask;
    },
    take(token) {
      if (matcher.acceptToken(token)) return true;
      throw badRequest("No token can continue the answer within the schema. Check that some value fits it.");
    },
    [Symbol.dispose]: () => matcher.dispose(),
  };
}
