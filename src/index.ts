// The library. What is exported here, and nothing else in src/, is kept stable.

import type {
  ChatModel,
  FinishReason,
  JsonObject,
  ModelRequest,
  ReplyEvent,
  ToolCall,
  Usage,
} from "./chat/types.ts";
import { openModel } from "./runtime/open.ts";
import type { ModelOptions } from "./runtime/options.ts";

export type {
  ChatRequest,
  CompletionRequest,
  Message,
  ModelInfo,
  ModelRequest,
  ReplyEvent,
  Tool,
  ToolCall,
  Usage,
} from "./chat/types.ts";
export { EngineError, type ErrorCode, PromptTooLong } from "./errors.ts";
export type { ModelOptions };

/** A whole reply. It is also an assistant's `Message`, to be sent back with the next turn. */
export interface Answer {
  readonly role: "assistant";
  readonly content: string;
  readonly reasoning: string;
  /** One that `length` cut short is left out. */
  readonly toolCalls: readonly ToolCall[];
  readonly finish: FinishReason;
  readonly usage: Usage;
}

export interface CallOptions {
  /** Stops the reply, and the call throws the signal's reason. */
  readonly signal?: AbortSignal;
}

/** Takes many requests at once. Disposing it frees the device. */
export interface Model extends AsyncDisposable {
  readonly info: ChatModel["info"];
  generate(request: ModelRequest, options?: CallOptions): Promise<Answer>;
  /** Leaving the loop stops the reply. */
  stream(request: ModelRequest, options?: CallOptions): AsyncIterable<ReplyEvent>;
  countTokens(request: ModelRequest): Promise<number>;
}

async function collect(events: AsyncIterable<ReplyEvent>): Promise<Answer> {
  const toolCalls: ToolCall[] = [];
  let [content, reasoning, json] = ["", "", ""];
  let call = { id: "", name: "" };
  for await (const event of events) {
    if (event.type === "text") content += event.text;
    else if (event.type === "thinking") reasoning += event.text;
    else if (event.type === "call") [call, json] = [{ id: event.id, name: event.name }, ""];
    else if (event.type === "arguments") json += event.json;
    else if (event.type === "callEnd") toolCalls.push({ ...call, arguments: JSON.parse(json) as JsonObject });
    else if (event.type === "finish") {
      return { role: "assistant", content, reasoning, toolCalls, finish: event.reason, usage: event.usage };
    }
  }
  throw new Error("A reply ended without finishing.");
}

/** Downloads the model on first use, picks whatever `options` leaves open, and loads it. */
export async function loadModel(options: ModelOptions = {}): Promise<Model> {
  const { ensureKernels } = await import("../tools/bin/first-run.ts");
  await ensureKernels(options.log);
  const model = await openModel(options);

  async function* stream(request: ModelRequest, { signal }: CallOptions = {}): AsyncGenerator<ReplyEvent> {
    const { events } = await model.reply(request, signal);
    for await (const batch of events) yield* batch;
    signal?.throwIfAborted();
  }

  return {
    info: model.info,
    stream,
    generate: (request, call) => collect(stream(request, call)),
    countTokens: (request) => model.countTokens(request),
    [Symbol.asyncDispose]: async () => model[Symbol.asyncDispose](),
  };
}
