// Tools that a provider runs, or whose schema only its own models know.

import { quote } from "../../util/json-file.ts";
import { Failure } from "../http/failure.ts";

interface WireTool {
  readonly type?: string;
  readonly external_web_access?: unknown;
}

/**
 * A search among the tools has nothing to find, since all are offered from the start. Nor has a web search that is
 * kept to the provider's own index, which is how Codex declares it by default.
 */
function isIdle({ type = "", external_web_access: live }: WireTool): boolean {
  return type.startsWith("tool_search") || (type.startsWith("web_search") && live === false);
}

/** `json` is the request as it came, and `tools` are its tools as they were parsed. */
export function refuseProviderTools(json: unknown, tools: readonly { readonly type: string }[] = []): void {
  const { tools: given, tool_choice: choice } = Object(json);
  if (choice === "none" || choice?.type === "none") return;
  const index = tools.findIndex(({ type }, i) => type === "other" && !isIdle(given?.[i] ?? {}));
  if (index < 0) return;
  const { kind } = Object(tools[index]);
  const message = `The tool ${quote(kind)} is one that a provider runs or defines, and this server has none. Turn it off, or declare it as a function and run it in the client.`;
  throw new Failure(400, message, `tools[${index}]`);
}
