import { EngineError } from "../../util/errors.ts";

export function unusable(reason: string): EngineError {
  return new EngineError(
    "bad_request",
    `The schema or pattern cannot be used. ${reason} Mend or simplify it.`,
  );
}
