/** What went wrong, for programs. People read the message. */
export type ErrorCode =
  | "bad_argument"
  | "bad_checkpoint"
  | "bad_golden"
  | "bad_request"
  | "backend_unavailable"
  | "busy"
  | "context_too_large"
  | "device_failure"
  | "invalid_answer"
  | "io_failure"
  | "out_of_memory"
  | "unsupported_model"
  | "worker_failure";

/** A failure that the user can act on. The message gives the cause and a remedy. */
export class EngineError extends Error {
  override readonly name = "EngineError";

  constructor(
    readonly code: ErrorCode,
    message: string,
    options?: ErrorOptions,
  ) {
    super(message, options);
  }
}

export function refuseArgument(message: string): never {
  throw new EngineError("bad_argument", message);
}

export function refuseRequest(message: string): never {
  throw new EngineError("bad_request", message);
}

export function isOutOfMemory(error: unknown): boolean {
  return error instanceof EngineError && error.code === "out_of_memory";
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}

/** Carries its numbers, because each API words this refusal in a way that its clients look for. */
export class PromptTooLong extends EngineError {
  constructor(
    readonly tokens: number,
    readonly context: number,
  ) {
    super(
      "context_too_large",
      `The prompt has ${tokens} tokens, and the context of ${context} must hold the reply too. ` +
        "Send less, or raise --context.",
    );
  }
}
