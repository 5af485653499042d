// The library. What is exported here, and nothing else in src/, is kept stable.

import { z } from "zod";
import type { ModelRequest, ReplyEvent } from "./chat/types.ts";
import { type Answer, collect } from "./llm/answer.ts";
import { type RunInfo as ModelInfo, openModel } from "./llm/open.ts";
import { rethrowWithOptionNames } from "./llm/option-names.ts";
import { checkArgument, type ModelOptions } from "./llm/options.ts";

export type {
  ChatRequest,
  CompletionRequest,
  Message,
  ModelRequest,
  ReplyEvent,
  Tool,
  ToolCall,
  Usage,
} from "./chat/types.ts";
export { EngineError, type ErrorCode, PromptTooLong } from "./util/errors.ts";
export type { Answer, ModelInfo, ModelOptions };

export interface CallOptions {
  /** Stops the reply, and the call throws the signal's reason. */
  readonly signal?: AbortSignal;
}

/** Takes many requests at once. Disposing it frees the device. */
export interface Model extends AsyncDisposable {
  readonly info: ModelInfo;
  generate(request: ModelRequest, options?: CallOptions): Promise<Answer>;
  /** Leaving the loop stops the reply. */
  stream(request: ModelRequest, options?: CallOptions): AsyncIterable<ReplyEvent>;
  countTokens(request: ModelRequest): Promise<number>;
  /** The ids that a request with this `prompt` would have. A special token that is written out becomes its id. */
  tokenize(text: string): Promise<number[]>;
  detokenize(tokens: readonly number[]): Promise<string>;
  /** The same as disposing it. Running replies fail. */
  close(): Promise<void>;
}

/** Downloads the model on first use, picks whatever `options` leaves open, and loads it. */
export async function loadModel(options: ModelOptions = {}): Promise<Model> {
  const model = await openModel(options).catch(rethrowWithOptionNames);

  async function* stream(request: ModelRequest, { signal }: CallOptions = {}): AsyncGenerator<ReplyEvent> {
    const { events } = await model.reply(request, signal).catch(rethrowWithOptionNames);
    for await (const batch of events) yield* batch;
    signal?.throwIfAborted();
  }

  const Tokens = z.array(z.int().nonnegative().lt(model.vocab));
  const close = async (): Promise<void> => model[Symbol.asyncDispose]();
  return {
    info: model.info,
    stream,
    generate: (request, call) => collect(stream(request, call)),
    countTokens: (request) => model.countTokens(request),
    tokenize: async (text) => [
      ...model.tokenizer.opening(checkArgument("text", text, z.string())),
      ...model.tokenizer.encode(text),
    ],
    detokenize: async (tokens) => model.tokenizer.decode(checkArgument("tokens", tokens, Tokens)),
    close,
    [Symbol.asyncDispose]: close,
  };
}
