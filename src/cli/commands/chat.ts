import { defineCommand } from "citty";
import { openModel } from "../../llm/open.ts";
import { modelArgs, modelOptions } from "../model-options.ts";
import { valuesOf } from "../options.ts";
import { replyArgs, replySettings } from "../reply-options.ts";
import { COMMANDS, Conversation } from "../terminal/conversation.ts";
import { LineEditor } from "../terminal/line-editor.ts";
import { attachImage } from "../terminal/prompt-input.ts";
import { exitOnClosedPipe } from "../terminal/reply-view.ts";

export default defineCommand({
  meta: { name: "chat", description: "Talk with the model in the terminal, where /help lists the commands" },
  args: { ...replyArgs, ...modelArgs },
  async run({ args, rawArgs }): Promise<void> {
    exitOnClosedPipe();
    const [options, settings] = [modelOptions(args), replySettings(args, rawArgs)];
    const images = await Promise.all(valuesOf(rawArgs, "image").map(attachImage));
    await using model = await openModel(options, "chat");
    const screens = { answer: process.stdout, aside: process.stderr };
    const conversation = new Conversation(model, { settings, system: args.system, images }, screens);
    if (process.stdin.isTTY)
      process.stderr.write("Type /help for the commands. Ctrl-C stops a reply, and Ctrl-D leaves.\n");

    using editor = new LineEditor(COMMANDS);
    for (let input = await editor.next(); input !== undefined; input = await editor.next()) {
      const stop = new AbortController();
      editor.onInterrupt = () => stop.abort();
      if (!(await conversation.take(input, stop.signal))) break;
      editor.onInterrupt = undefined;
    }
  },
});
