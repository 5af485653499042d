// Sample, then check. A grammar's mask cannot precede drafts that are made on the device, so each token is sampled
// freely and shown to the request's logits processor. If that refuses it, the device samples again under the mask.

import { maskAllows } from "../graph/sampling.ts";
import { refuseRequest } from "../util/errors.ts";
import type { Engine } from "./engine.ts";
import { type Prediction, withLogprobs } from "./prediction.ts";
import type { RequestState } from "./request-state.ts";

interface Refusal {
  readonly request: RequestState;
  readonly prediction: Prediction;
  readonly mask: Int32Array;
}

/** Passes sampled tokens through their requests' logits processors. A processor that throws fails its request alone. */
export class TokenChecker {
  constructor(private readonly engine: Engine) {}

  /** Whether the token of the last forward's `row` was kept as it is, and the request goes on. */
  offer(request: RequestState, prediction: Prediction, row: number): boolean {
    if (request.outcome) return false;
    const goesOn = request.attempt(() => {
      const allowed = request.processor.allows(prediction.token);
      if (allowed) return this.append(request, prediction);
      this.engine.hold(request.sequence, row);
      request.unchecked = { prediction, refused: allowed === false };
    });
    return goesOn === true;
  }

  /** Appends each unchecked token that is now allowed, and samples others in place of all that are refused. */
  resolve(requests: readonly RequestState[]): void {
    const refusals = requests.flatMap((request) => request.attempt(() => this.check(request)) ?? []);
    try {
      const drawn = this.engine.resample(
        refusals.map(({ request: { sequence }, mask }) => ({ sequence, mask })),
      );
      for (const [i, { request, prediction, mask }] of refusals.entries()) {
        request.attempt(() => {
          if (!maskAllows(mask, drawn[i].token))
            refuseRequest("The constraint allows no next token. Loosen the schema or grammar.");
          if (!request.outcome) this.append(request, { ...prediction, ...drawn[i] });
        });
      }
    } catch (error) {
      for (const { request } of refusals) request.fail(error);
    }
  }

  private check(request: RequestState): Refusal | undefined {
    if (!request.unchecked || request.outcome) return undefined;
    const { prediction, refused } = request.unchecked;
    const allowed = !refused && request.processor.allows(prediction.token);
    if (allowed === undefined) return undefined;
    request.unchecked = undefined;
    if (!allowed) return { request, prediction, mask: request.processor.allowed() };
    this.append(request, prediction);
  }

  private append(request: RequestState, prediction: Prediction): boolean {
    const decision = request.processor.take(withLogprobs(prediction, request.given.logprobs));
    if (typeof decision !== "string") this.engine.checkTokens(decision);
    request.append(prediction.token, decision);
    return decision === "go" && !request.outcome;
  }
}
