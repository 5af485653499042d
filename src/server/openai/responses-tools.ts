import { z } from "zod";
import type { ChatRequest, Tool } from "../../chat/types.ts";
import { orOther, Text } from "../api/fields.ts";
import { Freeform, freeformTool } from "./freeform.ts";
import { FunctionTool, functionTool, ToolMode } from "./openai.ts";

const LEAVES = [
  FunctionTool.extend({ type: z.literal("function") }),
  Freeform.extend({ type: z.literal("custom") }),
] as const;

export const WireTool = orOther(
  ...LEAVES,
  z.object({
    type: z.literal("namespace"),
    name: z.string(),
    description: Text,
    tools: z.array(orOther(...LEAVES)),
  }),
);

export const WireToolChoice = z.union([
  ToolMode,
  z.discriminatedUnion("type", [
    z.object({ type: z.literal(["function", "custom"]), name: z.string(), namespace: Text }),
    z.object({
      type: z.literal("allowed_tools"),
      mode: ToolMode,
      tools: z.array(z.object({ name: Text, namespace: Text })),
    }),
  ]),
]);

/** A tool as the client knows it. */
export interface Declared {
  readonly name: string;
  readonly namespace?: string;
  readonly freeform?: boolean;
}

/** The model's tools are one flat list. */
export function flatName({ name, namespace }: Declared): string {
  return namespace ? `${namespace.replace(/__$/, "")}__${name}` : name;
}

/** The tools that the client runs. */
export class Toolbox {
  private readonly entries = new Map<string, Declared & { tool: Tool }>();

  /** What a namespace is `about` is said once, with its first tool. */
  add(tools: readonly z.output<typeof WireTool>[], namespace?: string, about?: string): void {
    for (const wire of tools) {
      if (wire.type === "namespace") this.add(wire.tools, wire.name, wire.description);
      else if (wire.type !== "other") {
        const declared = { name: wire.name, namespace, freeform: wire.type === "custom" };
        const name = flatName(declared);
        const tool = wire.type === "custom" ? freeformTool(wire) : functionTool(wire);
        const description = about ? `${about}\n\n${tool.description ?? ""}`.trim() : tool.description;
        this.entries.set(name, { ...declared, tool: { ...tool, name, description } });
        about = undefined;
      }
    }
  }

  find(flat: string): Declared {
    return this.entries.get(flat) ?? { name: flat };
  }

  offer(choice: z.output<typeof WireToolChoice> | undefined): Pick<ChatRequest, "tools" | "toolChoice"> {
    const entries = [...this.entries.values()];
    const tools = entries.map(({ tool }) => tool);
    if (typeof choice !== "object") return { tools, toolChoice: choice };
    if (choice.type !== "allowed_tools") return { tools, toolChoice: { name: flatName(choice) } };
    const allowed = new Set(choice.tools.map(({ name = "", namespace }) => flatName({ name, namespace })));
    const kept = entries.filter(
      ({ tool, namespace }) => allowed.has(tool.name) || (namespace && allowed.has(namespace)),
    );
    return { tools: kept.map(({ tool }) => tool), toolChoice: choice.mode };
  }
}
