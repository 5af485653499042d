// A chat's state, and what each typed line does to it.

import { homedir } from "node:os";
import { type ChatModel, EFFORTS, type Message, type Part } from "../../chat/types.ts";
import { EngineError, PromptTooLong } from "../../util/errors.ts";
import type { Screen } from "../../util/meter.ts";
import { parseChoice } from "../options.ts";
import type { ReplySettings } from "../reply-options.ts";
import { attachImage, contentOf } from "./prompt-input.ts";
import { forTerminal, lengthNote, showReply } from "./reply-view.ts";

const HELP = {
  "/help": "Show this list",
  "/image FILE": "Attach an image to the next message",
  "/system TEXT": "Set the system message, or without TEXT remove it",
  "/effort LEVEL": `How much to think: ${EFFORTS.join(", ")}`,
  "/retry": "Answer the last message again",
  "/undo": "Forget the newest exchange",
  "/trim": "Forget the oldest exchange",
  "/clear": "Forget all exchanges",
  "/exit": "Leave, as Ctrl-D does",
  '"""': "On a line of its own, begins and ends a message of several lines",
  "Ctrl-C": "Stop the reply",
};

export const COMMANDS = Object.keys(HELP).flatMap((usage) => /^\/\w+/.exec(usage) ?? []);

export interface Opening {
  readonly settings: ReplySettings;
  readonly system?: string;
  readonly images: readonly Part[];
}

/** As a shell would read it, since that is how terminals write a file that is dropped on them. */
function pathIn(text: string): string {
  const quoted = /^(["'])(.*)\1$/.exec(text)?.[2];
  return quoted ?? text.replace(/\\(.)/g, "$1").replace(/^~(?=\/)/, homedir());
}

export class Conversation {
  private exchanges: (readonly [question: Message, answer: Message])[] = [];
  /** A message that got no answer. */
  private unanswered: Message | undefined;
  private settings: ReplySettings;
  private system: string | undefined;
  private images: readonly Part[];

  constructor(
    private readonly model: ChatModel,
    opening: Opening,
    private readonly screens: { readonly answer: Screen; readonly aside: Screen },
  ) {
    ({ settings: this.settings, system: this.system, images: this.images } = opening);
  }

  /** Returns whether the chat goes on. A refusal is shown, and changes nothing. */
  async take(input: string, signal: AbortSignal): Promise<boolean> {
    const [, command, rest = ""] = /^(\/[a-z?]+)(?: +(.*))?$/.exec(input.trim()) ?? [];
    if (command === "/exit" || command === "/quit") return false;
    try {
      if (command) await this.obey(command, rest, signal);
      else if (input.trim()) await this.ask(this.messageOf(input), this.exchanges, signal);
    } catch (error) {
      if (!(error instanceof EngineError) || ["worker_failure", "device_failure"].includes(error.code))
        throw error;
      this.say(error instanceof PromptTooLong ? this.explain(error) : error.message);
    }
    return true;
  }

  private say(text: string): void {
    this.screens.aside.write(`${forTerminal(text)}\n`);
  }

  private messageOf(text: string): Message {
    const content = contentOf(this.images, text);
    this.images = [];
    return { role: "user", content };
  }

  private explain({ tokens, context }: PromptTooLong): string {
    const remedy =
      this.exchanges.length > 0
        ? "Make room with /trim, /undo or /clear, and then send your message again with /retry."
        : "Send a shorter message, or start again with a larger --context.";
    return `The chat would have ${tokens} tokens, and the context holds ${context}. Nothing was forgotten. ${remedy}`;
  }

  private async ask(
    question: Message,
    before: Conversation["exchanges"],
    signal: AbortSignal,
  ): Promise<void> {
    const { model, system } = this;
    const messages = [
      ...(system ? [{ role: "system", content: system } as const] : []),
      ...before.flat(),
      question,
    ];
    if (before === this.exchanges) this.unanswered = question;
    const { events } = await model.reply({ ...this.settings, messages }, signal);
    const shown = await showReply(events, this.screens);
    const { content, reasoning, finish } = shown;
    if (content) {
      this.exchanges = [...before, [question, { role: "assistant", content, reasoning }]];
      this.unanswered = undefined;
    }
    const note = finish ? lengthNote(shown, model.info.context) : "Stopped.";
    if (note) this.say(content ? note : `${note} There was no answer yet: /retry asks again.`);
  }

  private async obey(command: string, rest: string, signal: AbortSignal): Promise<void> {
    const { exchanges } = this;
    switch (command) {
      case "/help":
      case "/?":
        return this.say(
          Object.entries(HELP)
            .map(([usage, text]) => `${usage.padEnd(15)}${text}`)
            .join("\n"),
        );
      case "/image":
        if (!rest) return this.say("Name a file: /image FILE.");
        if (!this.model.info.vision) return this.say("This model was loaded without a vision tower.");
        this.images = [...this.images, await attachImage(pathIn(rest))];
        return this.say(`Images for the next message: ${this.images.length}.`);
      case "/system":
        this.system = rest;
        return this.say(rest ? "The system message is set." : "There is now no system message.");
      case "/effort":
        this.settings = { ...this.settings, effort: parseChoice("/effort", rest, EFFORTS) };
        return this.say(`The effort is ${this.settings.effort}.`);
      case "/retry": {
        if (this.unanswered) return this.ask(this.unanswered, exchanges, signal);
        const [last] = exchanges.at(-1) ?? [];
        return last
          ? this.ask(last, exchanges.slice(0, -1), signal)
          : this.say("There is no message to answer.");
      }
      case "/undo":
        return this.keep(exchanges.slice(0, -1));
      case "/trim":
        return this.keep(exchanges.slice(1));
      case "/clear":
        this.images = [];
        return this.keep([]);
      default:
        return this.say(`${command} is not a command. /help lists them.`);
    }
  }

  private keep(exchanges: Conversation["exchanges"]): void {
    this.exchanges = exchanges;
    this.say(`Exchanges remembered: ${exchanges.length}.`);
  }
}
