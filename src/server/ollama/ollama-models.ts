// GET /api/tags, /api/ps and /api/version, and POST /api/show. The one model is always loaded.

import type { ChatModel } from "../../chat/types.ts";

/** Apps choose features by Ollama's version. This one has thinking, streamed calls and log-probabilities. */
export const OLLAMA_VERSION = "0.13.0";

const FAMILY = "mlxfast";
const DETAILS = {
  parent_model: "",
  format: "",
  family: FAMILY,
  families: [FAMILY],
  parameter_size: "",
  quantization_level: "",
};
const NEVER = "9999-01-01T00:00:00Z";

const timeOf = (unixTime: number): string => new Date(1000 * unixTime).toISOString();

/** `bytes` is the device memory in use. */
export function ollamaModels({ info }: ChatModel, bytes: number, started: number): object {
  const entry = {
    name: info.name,
    model: info.name,
    modified_at: timeOf(started),
    expires_at: NEVER,
    digest: Bun.SHA256.hash(info.name, "hex"),
    size: bytes,
    size_vram: info.backend === "cpu" ? 0 : bytes,
    context_length: info.context,
    details: DETAILS,
  };
  return { models: [entry] };
}

/** Apps look for the context size under the architecture's name. */
export function ollamaShow({ info, thinks }: ChatModel, started: number): object {
  return {
    modified_at: timeOf(started),
    parameters: `num_ctx ${info.context}`,
    details: DETAILS,
    model_info: {
      "general.architecture": FAMILY,
      "general.basename": info.name,
      [`${FAMILY}.context_length`]: info.context,
    },
    capabilities: [
      "completion",
      "tools",
      ...(thinks ? ["thinking"] : []),
      ...(info.vision ? ["vision"] : []),
    ],
  };
}
