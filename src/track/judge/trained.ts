// A run on the small trained model, whose golden Hugging Face transformers recorded.

import { SMOLLM2 } from "../../hub/catalogue.ts";
import { setupContext } from "../../hub/provision.ts";
import { locateRelease } from "../../llm/locate.ts";
import { type InputRequest, type Inputs, identifyWeights } from "./inputs.ts";

export const TRAINED_GOLDENS = "correctness_prompts/smollm2-135m";

export async function trainedInputs({ track, mode, env, run }: InputRequest): Promise<Inputs> {
  const { path: weights } = await locateRelease(SMOLLM2, setupContext(env));
  const { repository, revision } = SMOLLM2;
  const found = await identifyWeights(weights, track, mode, run);
  const rules = { ...found.rules, modelType: "llama", provenances: [{ repository, revision }] };
  return {
    weights,
    golden: { path: `${TRAINED_GOLDENS}/${mode}.golden.json` },
    identity: { ...found, rules },
  };
}
