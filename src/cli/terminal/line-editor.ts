import { createInterface, type Interface } from "node:readline";

const [PASTES_MARKED, PASTES_PLAIN] = ["\x1b[?2004h", "\x1b[?2004l"];
const FENCE = '"""';
const [FIRST_PROMPT, LATER_PROMPT] = [">>> ", "... "];

/** Reads whole messages. One has several lines if they were pasted together, or typed between two fences. */
export class LineEditor implements Disposable {
  /** Takes Ctrl-C while it is set. Otherwise Ctrl-C discards what was typed. */
  onInterrupt: (() => void) | undefined;
  private readonly terminal = process.stdin.isTTY === true && process.stdout.isTTY === true;
  private readonly readline: Interface;
  private readonly ready: string[] = [];
  private lines: string[] = [];
  private fenced = false;
  private pasting = false;
  private closed = false;
  private wake: (() => void) | undefined;

  constructor(commands: readonly string[]) {
    this.readline = createInterface({
      input: process.stdin,
      output: this.terminal ? process.stdout : undefined,
      terminal: this.terminal,
      historySize: 1000,
      crlfDelay: Infinity,
      completer: (line: string) => [commands.filter((name) => line !== "" && name.startsWith(line)), line],
    });
    this.readline.on("line", (line) => this.take(line)).on("close", () => this.close());
    this.readline.on("SIGINT", this.interrupt);
    process.on("SIGINT", this.interrupt);
    if (!this.terminal) return;
    process.stdin.on("keypress", (_, key) => {
      if (key?.name?.startsWith("paste-")) this.pasting = key.name === "paste-start";
    });
    process.stdout.write(PASTES_MARKED);
  }

  /** Undefined at the end of the input. */
  async next(): Promise<string | undefined> {
    if (this.ready.length === 0 && !this.closed) {
      const arrival = Promise.withResolvers<void>();
      this.wake = arrival.resolve;
      this.prompt();
      await arrival.promise;
      this.wake = undefined;
    }
    return this.ready.shift();
  }

  [Symbol.dispose](): void {
    process.off("SIGINT", this.interrupt);
    this.readline.close();
    if (this.terminal) process.stdout.write(PASTES_PLAIN);
  }

  private prompt(): void {
    if (!this.terminal || !this.wake) return;
    this.readline.setPrompt(this.fenced || this.lines.length > 0 ? LATER_PROMPT : FIRST_PROMPT);
    this.readline.prompt(true);
  }

  private take(line: string): void {
    const isFence = line.trim() === FENCE && !this.pasting && (this.fenced || this.lines.length === 0);
    if (isFence) this.fenced = !this.fenced;
    else this.lines.push(line);
    if (this.fenced || this.pasting) this.prompt();
    else this.submit();
  }

  private submit(): void {
    this.ready.push(this.lines.splice(0).join("\n"));
    this.wake?.();
    this.wake = undefined;
  }

  private close(): void {
    this.closed = true;
    if (this.lines.length > 0 && !this.terminal) this.submit();
    this.wake?.();
  }

  private readonly interrupt = (): void => {
    if (this.onInterrupt) {
      this.onInterrupt();
    } else if (!this.terminal) {
      this.readline.close();
    } else {
      const empty = this.readline.line === "" && this.lines.length === 0 && !this.fenced;
      [this.lines, this.fenced, this.pasting] = [[], false, false];
      this.readline.write(null, { ctrl: true, name: "e" });
      this.readline.write(null, { ctrl: true, name: "u" });
      if (empty) process.stdout.write("\nTo leave, press Ctrl-D or type /exit.\n");
      this.prompt();
    }
  };
}
