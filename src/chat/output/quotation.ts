/**
 * What a call that begins here would be.
 *
 * - `action`: it starts a line of plain text, as the model was trained to write it.
 * - `doubtful`: it is in mid-line, or set off by a blank line inside a fence that may have been left open.
 * - `quoted`: it is in Markdown code, or in a block quote.
 */
export type Setting = "action" | "doubtful" | "quoted";

/** A fence may open a list item or be inside a quote. */
const FENCE = /^(?:[\s>]|[-*+] |\d+[.)] )*(`{3,}|~{3,})(.*)$/s;
/** A line's start says all that is needed of it, but for its code spans. */
const LINE_START = 200;

/** Follows the Markdown of a text as it streams. */
export class Quotation {
  private line = "";
  private afterBlankLine = false;
  private fence = "";
  /** The backticks that opened a code span on this line, and those that are being read. */
  private span = 0;
  private backticks = 0;

  get setting(): Setting {
    const { line } = this;
    if (this.fence) return line === "" && this.afterBlankLine ? "doubtful" : "quoted";
    if (this.spanAfterBackticks() > 0 || /^(\s*>|\s*~~~| {4}\s*$|\s*\t\s*$)/.test(line)) return "quoted";
    return line.trim() === "" ? "action" : "doubtful";
  }

  push(text: string): void {
    for (const character of text) {
      if (character === "`") this.backticks++;
      else [this.span, this.backticks] = [this.spanAfterBackticks(), 0];
      if (character === "\n") this.endLine();
      else if (this.line.length < LINE_START) this.line += character;
    }
  }

  private spanAfterBackticks(): number {
    return this.span === this.backticks ? 0 : this.span || this.backticks;
  }

  private endLine(): void {
    const { line, fence } = this;
    const [, marks = "", rest = ""] = FENCE.exec(line) ?? [];
    if (fence) this.fence = marks.startsWith(fence) && rest.trim() === "" ? "" : fence;
    else if (marks && !rest.includes("`")) this.fence = marks;
    // Models also open a fence at the end of a sentence.
    else if (this.span >= 3 && /`\w*\s*$/.test(line)) this.fence = "`".repeat(this.span);
    this.afterBlankLine = line.trim() === "";
    this.line = "";
    this.span = 0;
  }
}
