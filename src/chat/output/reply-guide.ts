import type { Decision, LogitsProcessor, RequestCounts, SampledToken } from "../../engine/request.ts";
import { ToolNames } from "../prompt/tool-names.ts";
import type { Rules } from "../rules.ts";
import type { ChosenLogprob, FinishReason, TokenLogprob } from "../types.ts";
import type { Vocabulary } from "../vocabulary.ts";
import { Answer, type Emit } from "./answer.ts";
import { Thought } from "./thought.ts";

/** Limits which tokens may come next. */
export interface Constraint extends Disposable {
  allows(token: number): boolean;
  /** A new array, as `LogitsProcessor.allowed` gives it. */
  allowed(): Int32Array;
  /** False once the constraint has no more to say. */
  take(token: number): boolean;
}

const STREAM = { stream: true };

/** Reads one reply token by token, and steers it: first the thought, if there is one, and then the answer. */
export class ReplyGuide implements LogitsProcessor {
  private readonly decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  private readonly thought: Thought;
  private readonly answer: Answer;
  private readonly thinkStart: number;
  private readonly thinkEnd: number;
  private readonly callStart: number;
  private thinking: boolean;
  /** Whether the next token may open a thought. */
  private mayThink: boolean;
  private reasoning = 0;
  /** The call that the answer must begin with, until it is forced. */
  private owedCall: readonly number[] | undefined;
  private finished: FinishReason | undefined;

  /** `constraint` holds the answer to a schema. The guide disposes of it. */
  constructor(
    private readonly rules: Rules,
    private readonly vocabulary: Vocabulary,
    private readonly emit: Emit,
    private constraint?: Constraint,
  ) {
    this.thought = new Thought(rules, emit);
    this.answer = new Answer(rules, emit);
    this.thinkStart = vocabulary.marker("<think>");
    this.thinkEnd = vocabulary.marker("</think>");
    this.callStart = vocabulary.marker("<tool_call>");
    this.thinking = rules.opening === "thinking";
    this.mayThink = rules.opening === "either";
    this.owedCall = rules.forcedCall;
  }

  begin(cached: number): void {
    this.emit({ type: "start", prompt: this.rules.promptTokens, cached });
  }

  allows(token: number): boolean {
    if (this.thinking || this.owedCall) return true;
    return this.ruling(token) ?? this.constraint?.allows(token) ?? true;
  }

  allowed(): Int32Array {
    if (this.thinking || this.owedCall) return this.vocabulary.mask(() => true);
    const mask = this.constraint?.allowed() ?? this.vocabulary.mask(() => true);
    for (const token of [...this.vocabulary.stopTokens, this.thinkStart, this.thinkEnd, this.callStart]) {
      const ruling = token < 0 ? undefined : this.ruling(token);
      if (ruling === true) mask[token >> 5] |= 1 << token;
      if (ruling === false) mask[token >> 5] &= ~(1 << token);
    }
    return mask;
  }

  take(choice: SampledToken): Decision {
    if (this.thinking) return this.think(choice.token);
    this.thinking = this.mayThink && choice.token === this.thinkStart;
    this.mayThink = false;
    if (this.thinking) return "go";
    if (this.owedCall) return this.forceCall();
    if (this.vocabulary.stopTokens.includes(choice.token)) {
      this.constrain(undefined);
      return this.rules.ignoreEnd ? "go" : this.finish(true);
    }
    this.follow(choice.token);
    const { begun } = this.answer;
    const text = this.textOf(choice.token);
    if (!begun && text.trim() !== "") this.thought.release();
    this.answer.push(text, this.logprobOf(choice));
    return this.answer.done ? this.finish(true) : "go";
  }

  end(outcome: Parameters<LogitsProcessor["end"]>[0], counts: RequestCounts): void {
    this.constrain(undefined);
    if (outcome !== "stopped" && outcome !== "length") return;
    if (!this.finished) this.finish(false);
    const { stop } = this.answer;
    const usage = {
      ...counts,
      prompt: this.rules.promptTokens,
      reasoning: Math.min(this.reasoning, counts.generated),
    };
    this.emit({
      type: "finish",
      reason: this.finished ?? "length",
      ...(stop !== undefined && { stop }),
      usage,
    });
  }

  /** What the reply's own rules say of a token in the answer, if anything. They come before the constraint. */
  private ruling(token: number): boolean | undefined {
    const { rules } = this;
    if (token === this.callStart && rules.calls === "none") return false;
    if (this.answer.begun || rules.opening === "text") return undefined;
    if (token === this.callStart) return rules.tools.size > 0 || undefined;
    if (token === this.thinkStart) return this.mayThink;
    if (token === this.thinkEnd) return false;
    return this.vocabulary.stopTokens.includes(token) ? rules.ignoreEnd || this.thought.hasCalls : undefined;
  }

  private think(token: number): Decision {
    const { rules, thought } = this;
    const ended = this.vocabulary.stopTokens.includes(token) && !rules.ignoreEnd;
    if (!ended && token !== this.thinkEnd && this.reasoning !== rules.thinkingBudget) {
      this.reasoning++;
      if (!this.vocabulary.stopTokens.includes(token)) thought.push(this.textOf(token));
      return "go";
    }
    this.thinking = false;
    // The rest of a character that was cut will never come.
    this.decoder.decode();
    thought.close(ended);
    if (ended && thought.hasCalls) return this.finish(true);
    if (!thought.hasCalls) thought.release();
    if (token !== this.thinkEnd) return [...rules.closeThinking, ...this.forceCall()];
    if (!this.owedCall && !this.constraint) return "go";
    return [...rules.closeThinking.slice(rules.closeThinking.indexOf(token)), ...this.forceCall()];
  }

  private forceCall(): readonly number[] {
    const { owedCall, rules } = this;
    if (!owedCall) return [];
    this.owedCall = undefined;
    for (const token of owedCall) this.answer.push(this.textOf(token));
    this.constrain(rules.tools.size > 1 ? new ToolNames(rules.tools.keys(), this.vocabulary) : undefined);
    return owedCall;
  }

  /** With both tools and a schema, the answer's first token says which of the two it is. */
  private follow(token: number): void {
    if (!this.constraint) return;
    const { begun } = this.answer;
    if (!begun && token !== this.callStart) this.answer.takeAsText();
    if ((!begun && token === this.callStart) || !this.constraint.take(token)) this.constrain(undefined);
  }

  private constrain(next: Constraint | undefined): void {
    this.constraint?.[Symbol.dispose]();
    this.constraint = next;
  }

  private finish(ended: boolean): "stop" {
    const { thought, answer } = this;
    if (ended && !answer.begun && thought.hasCalls) {
      thought.makeCalls();
      this.finished = "tools";
      return "stop";
    }
    thought.close(false);
    thought.release();
    const whole = answer.finish(ended);
    if (answer.stop !== undefined) this.finished = "stop";
    else if (!whole || !ended) this.finished = "length";
    else this.finished = answer.calls > 0 ? "tools" : "end";
    return "stop";
  }

  private textOf(token: number): string {
    return this.decoder.decode(this.vocabulary.bytes(token), STREAM);
  }

  private logprobOf({ token, logprob, top = [] }: SampledToken): ChosenLogprob | undefined {
    if (logprob === undefined) return undefined;
    const describe = (of: { token: number; logprob: number }): TokenLogprob => {
      const bytes = this.vocabulary.bytes(of.token);
      return { text: Buffer.from(bytes).toString(), bytes: [...bytes], logprob: of.logprob };
    };
    return { ...describe({ token, logprob }), top: top.map(describe) };
  }
}
