import type { ModelInfo } from "../../chat/types.ts";

/** One entry with the fields of both APIs, and the names under which clients look for the context size. */
export function modelEntry(info: ModelInfo, id: string, created: number) {
  return {
    id,
    object: "model",
    type: "model",
    created,
    created_at: new Date(created * 1000).toISOString(),
    owned_by: "mlxfast",
    display_name: info.name,
    capabilities: null,
    line: null,
    lifecycle: "active",
    deprecated_at: null,
    retires_at: null,
    max_input_tokens: info.context,
    max_tokens: info.context,
    max_model_len: info.context,
    context_length: info.context,
    mlxfast: info,
  };
}

export function modelList(info: ModelInfo, created: number) {
  const data = [modelEntry(info, info.name, created)];
  return { object: "list", data, has_more: false, first_id: info.name, last_id: info.name };
}
