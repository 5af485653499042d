// POST /v1/chat/completions

import { z } from "zod";
import type { ChatRequest, Content, Message, ToolCall } from "../../chat/types.ts";
import type { Api, Setting } from "../api/api.ts";
import { checkBody } from "../api/check-body.ts";
import { Constraints, constraintOptions } from "../api/constraints.ts";
import {
  Alternatives,
  Flag,
  optional,
  orOther,
  replyOptions,
  Text,
  typedAs,
  Verbosity,
  verbosityNote,
} from "../api/fields.ts";
import { textPart, unreadablePart } from "../api/parts.ts";
import { refuseProviderTools } from "../api/provider-tools.ts";
import { hidesThinking, Thinking, thinkingOptions } from "../api/thinking.ts";
import { Failure } from "../http/failure.ts";
import { ChatChoice } from "./chat-reply.ts";
import { CHAT, ChoicesBody, ChoicesWriter, checkChoices } from "./choices.ts";
import { Freeform, freeformTool } from "./freeform.ts";
import { FunctionTool, functionTool, PastArguments, pastArguments, ToolMode } from "./openai.ts";

const WirePart = orOther(
  z.object({ type: z.literal("text"), text: z.string() }),
  z.object({ type: z.literal("file"), file: optional(z.object({ file_data: Text, filename: Text })) }),
  z.object({ type: z.literal("refusal"), refusal: z.string() }),
  z.object({ type: z.literal("thinking"), thinking: z.string() }),
  z.object({
    type: z.literal("image_url"),
    image_url: z.union([z.object({ url: z.string() }).transform(({ url }) => url), z.string()]),
  }),
);

const Called = z.object({ name: z.string(), arguments: PastArguments });

const WireCall = typedAs(
  "function",
  z.discriminatedUnion("type", [
    z.object({ type: z.literal("function"), id: Text, function: Called }),
    z.object({
      type: z.literal("custom"),
      id: Text,
      custom: z.object({ name: z.string(), input: z.string() }),
    }),
  ]),
);

const WireMessage = z.object({
  role: z.enum(["system", "developer", "user", "assistant", "tool", "function"]),
  content: optional(z.union([z.string(), z.array(WirePart)])),
  name: Text,
  refusal: Text,
  reasoning_content: Text,
  reasoning: Text,
  tool_calls: optional(z.array(WireCall)),
  function_call: optional(Called),
  tool_call_id: Text,
  prefix: Flag,
});

const WireTool = typedAs(
  "function",
  orOther(
    z.object({ type: z.literal("function"), function: FunctionTool }),
    z.object({ type: z.literal("custom"), custom: Freeform }),
  ),
);

const Name = z.object({ name: z.string() });
const Named = z.union([
  z.object({ function: Name }).transform((tool) => tool.function),
  z.object({ custom: Name }).transform((tool) => tool.custom),
]);

export const ChatBody = ChoicesBody.extend({
  ...Thinking.shape,
  ...Constraints.shape,
  messages: z.array(WireMessage).min(1),
  tools: optional(z.array(WireTool)),
  tool_choice: optional(
    z.union([
      ToolMode,
      Named,
      z.object({ allowed_tools: z.object({ mode: ToolMode, tools: z.array(Named) }) }),
    ]),
  ),
  parallel_tool_calls: Flag,
  verbosity: Verbosity,
  logprobs: Flag,
  top_logprobs: Alternatives,
  continue_final_message: Flag,
  add_generation_prompt: Flag,
});

type ChatBody = z.output<typeof ChatBody>;
type WireMessage = z.output<typeof WireMessage>;

export const chatCompletions: Api = (json, setting) => {
  const body = checkBody(ChatBody, json);
  const { n = 1 } = body;
  checkChoices(n, setting.limits);
  refuseProviderTools(json, ["function", "custom"]);
  const continueLast = body.continue_final_message ?? body.messages.at(-1)?.prefix;
  if (body.add_generation_prompt === false && !continueLast) {
    const message = "add_generation_prompt is false. That is supported only with continue_final_message.";
    throw new Failure(400, message, "add_generation_prompt");
  }
  const withLogprobs = body.logprobs ?? Boolean(body.top_logprobs);
  const request: ChatRequest = {
    messages: [
      ...verbosityNote(body.verbosity),
      ...body.messages.map((message) => messageOf(message, setting)),
    ],
    continueLast,
    ...toolsOf(body),
    parallelToolCalls: body.parallel_tool_calls,
    ...thinkingOptions(body),
    ...constraintOptions(body),
    logprobs: withLogprobs ? (body.top_logprobs ?? 0) : undefined,
  };
  const requests = Array.from({ length: n }, (_, i) => ({ ...request, ...replyOptions(body, i) }));
  const freeform = new Set(body.tools?.flatMap((tool) => (tool.type === "custom" ? tool.custom.name : [])));
  const choices = requests.map(() => new ChatChoice(freeform, withLogprobs, hidesThinking(body)));
  return {
    requests,
    promptField: "messages",
    stream: body.stream === true,
    writer: new ChoicesWriter(CHAT, body, setting.model, choices),
  };
};

function toolsOf({
  tools: declared = [],
  tool_choice: choice,
}: ChatBody): Pick<ChatRequest, "tools" | "toolChoice"> {
  const tools = declared.flatMap((tool) => {
    if (tool.type === "other") return [];
    return tool.type === "function" ? functionTool(tool.function) : freeformTool(tool.custom);
  });
  if (typeof choice !== "object" || "name" in choice) return { tools, toolChoice: choice };
  const allowed = new Set(choice.allowed_tools.tools.map(({ name }) => name));
  return { tools: tools.filter(({ name }) => allowed.has(name)), toolChoice: choice.allowed_tools.mode };
}

function messageOf(message: WireMessage, setting: Setting): Message {
  const { role, name } = message;
  const content = contentOf(message, setting);
  if (role === "tool" || role === "function") return { role: "tool", content, callId: message.tool_call_id };
  if (role !== "assistant") return { role: role === "user" ? role : "system", content, name };
  const parts = Array.isArray(message.content) ? message.content : [];
  const thoughts = parts.flatMap((part) => (part.type === "thinking" ? part.thinking : []));
  const reasoning = message.reasoning_content || message.reasoning || thoughts.join("\n\n") || undefined;
  return { role, content, name, reasoning, toolCalls: callsOf(message, setting) };
}

function contentOf({ role, content, refusal }: WireMessage, { attachments }: Setting): Content {
  if (!Array.isArray(content)) return content ?? refusal ?? "";
  return content.flatMap((part) => {
    if (part.type === "thinking") return [];
    if (part.type === "image_url") return attachments.fromUrl(part.image_url, role === "tool");
    if (part.type === "file")
      return attachments.fromFile(part.file?.file_data, part.file?.filename, role === "tool");
    if (part.type === "other") return unreadablePart(part.kind, role !== "user");
    return textPart(part.type === "text" ? part.text : part.refusal);
  });
}

function callsOf(
  { tool_calls: calls = [], function_call: legacy }: WireMessage,
  { limits }: Setting,
): ToolCall[] {
  const called = ({ name, arguments: given }: z.output<typeof Called>) => ({
    name,
    arguments: pastArguments(given, limits),
  });
  if (legacy) return [called(legacy)];
  return calls.map((call) =>
    call.type === "function"
      ? { id: call.id, ...called(call.function) }
      : { id: call.id, name: call.custom.name, arguments: { input: call.custom.input } },
  );
}
