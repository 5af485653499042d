import { PromptLookup } from "../model/drafters/lookup.ts";
import { EngineError, messageOf } from "../util/errors.ts";
import { type Stop, type Text, usefulBranchPoints } from "./cache/prefixes.ts";
import type { Engine } from "./engine.ts";
import { withLogprobs } from "./logprobs.ts";
import type { EngineRequest, LogitsProcessor } from "./request.ts";
import type { Sequence } from "./sequence.ts";
import type { Drafting } from "./speculative/batch-drafts.ts";

/** Lookup indexes a long prompt over several rounds, so that none is held up. */
const INDEXED_A_ROUND = 1024;

/** One job on its way, and all that passes between it and its guide. A guide that throws sets `outcome`. */
export class Task implements Drafting {
  readonly text: Text;
  /** Set once, when the job is over. The scheduler then ends it. */
  outcome: Parameters<LogitsProcessor["end"]>[0] | undefined;
  /** While it has a slot. */
  sequence!: Sequence;
  /** The snapshots that are still to be taken in its prompt. */
  stops: Stop[] = [];
  /** A running job that is reading a prefix of this one's prompt. */
  awaits: { readonly leader: Task; readonly stop: Stop } | undefined;
  /** The most rows that it takes in a pass. It falls when the device has no working memory for them. */
  mostRows = Number.POSITIVE_INFINITY;
  private readonly tokens: number[];
  private readonly lookup = new PromptLookup();
  private readonly counts = { cached: 0, drafted: 0, accepted: 0 };
  private readonly times: { begun?: number; first?: number; last?: number } = {};
  /** The logits of a row whose draw the guide refused. */
  private refused: Float32Array | undefined;

  /** `maxLength` counts the prompt and the reply. */
  constructor(
    private readonly engine: Engine,
    readonly job: EngineRequest,
    private readonly guide: LogitsProcessor,
    private readonly maxLength: number,
    private readonly now: () => number,
  ) {
    const { prompt, images = [], branchPoints = [] } = job;
    this.tokens = [...prompt];
    this.text = {
      tokens: this.tokens,
      promptLength: prompt.length,
      cacheSalt: job.cacheSalt,
      images: images.map(({ start, digest }) => ({ start, digest })),
      branchPoints: usefulBranchPoints(branchPoints, prompt.length),
    };
  }

  get length(): number {
    return this.tokens.length;
  }

  /** Tokens that it may still add. */
  get left(): number {
    return this.maxLength - this.tokens.length;
  }

  /** Tokens that the model must read before the job can join a round, whose anchor is the last token. */
  get unread(): number {
    const { length } = this.tokens;
    return (length > this.text.promptLength ? length - 1 : length) - this.sequence.length;
  }

  guess(count: number): readonly number[] | undefined {
    const { lookup, tokens } = this;
    lookup.append(tokens.slice(lookup.length, lookup.length + INDEXED_A_ROUND));
    if (lookup.length < tokens.length) return undefined;
    const guesses = lookup.guess(count);
    return guesses.length === count ? guesses : undefined;
  }

  fail(error: unknown): void {
    this.outcome = error instanceof Error ? error : new Error(messageOf(error));
  }

  /** The guide hears only of the first time that the job gets a slot. */
  begin(cached: number): void {
    if (this.times.begun !== undefined) return;
    this.times.begun = this.now();
    this.counts.cached = cached;
    try {
      this.guide.begin(cached);
    } catch (error) {
      this.fail(error);
    }
  }

  /**
   * Offers the guide what the last pass chose, from that pass's prediction `firstRow` on, and takes back the rows
   * after the first token that does not simply stand. It runs no program, so the pass's logits last.
   */
  follow(tokens: readonly number[], firstRow: number, drafts: number): void {
    const { engine, sequence, counts } = this;
    let i = 0;
    try {
      for (; !this.outcome; i++) {
        if (!this.guide.allows(tokens[i])) {
          this.refused = engine.logits(firstRow + i);
          break;
        }
        const logits = this.job.logprobs === undefined ? undefined : engine.logits(firstRow + i);
        if (!this.take(tokens[i], logits) || i === tokens.length - 1) break;
      }
      sequence.truncate(sequence.length - (tokens.length - 1 - i));
    } catch (error) {
      this.fail(error);
    }
    counts.drafted += drafts;
    counts.accepted += Math.min(i, drafts);
  }

  /** If the guide refused a draw, draws again among the tokens that it allows. */
  redraw(): void {
    const logits = this.refused;
    this.refused = undefined;
    if (!logits || this.outcome) return;
    try {
      const mask = this.guide.allowed();
      const allows = (token: number): boolean => ((mask[token >>> 5] >>> (token & 31)) & 1) === 1;
      const masked = new Float32Array(logits.length).fill(Number.NEGATIVE_INFINITY);
      for (let token = 0; token < logits.length; token++) if (allows(token)) masked[token] = logits[token];
      const token = this.engine.redraw(this.sequence, masked);
      if (!allows(token))
        throw new EngineError(
          "bad_request",
          "The constraint allows no next token. Loosen the schema or grammar.",
        );
      this.take(token, this.job.logprobs === undefined ? undefined : logits);
    } catch (error) {
      this.fail(error);
    }
  }

  end(): void {
    const { begun = 0, first, last = 0 } = this.times;
    try {
      this.guide.end(this.outcome ?? "cancelled", {
        ...this.counts,
        generated: this.tokens.length - this.text.promptLength,
        prefillMs: first === undefined ? 0 : first - begun,
        decodeMs: first === undefined ? 0 : last - first,
      });
    } catch {
      // The job is over, and its guide was the only one to tell.
    }
  }

  /** Whether the token stood and the job goes on. */
  private take(token: number, logits: Float32Array | undefined): boolean {
    const { tokens, times } = this;
    times.last = this.now();
    times.first ??= times.last;
    const verdict = this.guide.take(logits ? withLogprobs(token, logits, this.job.logprobs ?? 0) : { token });
    if (typeof verdict === "string") tokens.push(token);
    else {
      this.engine.checkTokens(verdict);
      for (const forced of verdict.slice(0, this.left)) tokens.push(forced);
    }
    if (verdict === "stop") this.outcome ??= "stopped";
    if (this.left === 0) this.outcome ??= "length";
    return verdict === "go" && !this.outcome;
  }
}
