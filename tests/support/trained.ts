// A small trained model, for the tests that random weights cannot serve. It is downloaded once, 272 MB, into the
// Hugging Face cache.

import { describe, test } from "bun:test";
import { TransferError } from "../../src/hub/http.ts";
import { setupContext } from "../../src/hub/provision.ts";
import { locateTarget } from "../../src/llm/locate.ts";

export const TRAINED_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct";

/** Its folder, or undefined where the hub cannot be reached. */
export const trainedModel = await locateTarget(TRAINED_NAME, setupContext(process.env)).then(
  ({ path }) => path,
  (error) => {
    if (!(error instanceof TransferError)) throw error;
  },
);

/** Declares `suite(folder)`, or a visible skip. */
export function onTrainedModel(name, suite) {
  if (trainedModel) describe(name, () => suite(trainedModel));
  else test.skip(`${name}: ${TRAINED_NAME} could not be downloaded`, () => {});
}
