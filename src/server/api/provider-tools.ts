// Tools that a provider runs, or whose schema only its own models know.

import { quote } from "../../util/json-file.ts";
import { Failure } from "../http/failure.ts";

const ADDING_ITEMS = ["additional_tools", "tool_search_output"];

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

/** Finds them in `tools`, in its namespaces, and in input items that add tools. `json` has passed its schema. */
export function refuseProviderTools(json: unknown, served: readonly string[]): void {
  const { tools, input, tool_choice: choice } = Object(json);
  if (choice === "none" || choice?.type === "none") return;
  const added = [input].flat().flatMap((item) => (ADDING_ITEMS.includes(item?.type) && item.tools) || []);
  const foreign = [...(tools ?? []), ...added]
    .flatMap((tool) => (tool?.type === "namespace" && served.includes(tool.type) ? tool.tools : tool))
    .find(
      (tool) => typeof tool?.type === "string" && tool.type && !served.includes(tool.type) && !isIdle(tool),
    );
  if (!foreign) return;
  const message = `The tool ${quote(foreign.type)} is one that a provider runs or defines, and this server has none. Turn it off, or declare it as a function and run it in the client.`;
  throw new Failure(400, message, "tools");
}
