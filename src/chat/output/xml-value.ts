// Finds the end of `<parameter=KEY>\nVALUE\n</parameter>`. Values have no escapes, and may hold any tags.
//
// Closing tags end a value for sure if they close nothing that the value itself opened, and more markup or the end of
// the turn follows them. Where only one of the two holds they are a possible end. Text from there on is set aside: it
// is part of the value if a sure end comes, and is read again as what follows the value if none does.

import { type Found, MAYBE, nextTag, type Tag, tagAt } from "./call-tags.ts";

/** The most closing tags in a row that are looked past. */
const LONGEST_RUN = 8;
/** `</function>`, and what models invent in its place. */
const CALL_CLOSER = /function|tool|invoke/;

/**
 * - `nested`: markup follows, but the tags may belong to an example in the value.
 * - `trailed`: the tags are the value's own, but prose follows. With `closed`, the closing token is among them.
 */
type Ending = "sure" | "nested" | "trailed" | "closed";

export class XmlValue {
  private readonly opened = { call: 0, function: 0, parameter: 0 };
  /** Whether a newline followed the opening tag. */
  private framed: boolean | undefined;
  private mentionsParameter = false;
  private possible: Ending | undefined;
  private aside = "";

  /**
   * `wanted` says whether a key is one that the tool has, and that the call has not given yet. Only a call that
   * `streams` sets text aside. Any other is text if prose follows it, and the prose should not have to wait.
   */
  constructor(
    private readonly opener: Tag,
    private readonly wanted: (key: string) => boolean,
    private readonly streams: boolean,
  ) {}

  /** Takes `used` characters of `text`. `content` is what is now known to be the value's, with its first newline. */
  read(text: string): { used: number; content: string; ended: boolean } {
    this.framed ??= text.startsWith("\n");
    let [used, content] = [0, ""];
    const take = (end: number) => {
      if (this.possible) this.aside += text.slice(used, end);
      else content += text.slice(used, end);
      used = end;
    };
    for (let at = text.indexOf("<"); at >= 0; at = text.indexOf("<", at + 1)) {
      const ownLine = text[at - 1] === "\n";
      const tag = tagAt(text, at);
      if (!tag) continue;
      take(at - Number(ownLine));
      if (tag === MAYBE || tag.kind === "end" || tag.kind === "cut") return { used, content, ended: false };
      const found = this.ending(text, tag, ownLine);
      if (found === MAYBE) return { used, content, ended: false };
      const ending = this.streams || !found ? found : found === "nested" ? undefined : "sure";
      if (ending && !(ending === "nested" && this.possible)) {
        content += this.aside;
        this.aside = "";
        this.possible = ending;
      }
      if (ending === "sure") return { used, content, ended: true };
      this.count(tag);
      take(tag.end);
    }
    take(text.length - Number(text.endsWith("\n")));
    return { used, content, ended: false };
  }

  /** When no more text will come: what was set aside, and the kind of possible end that it begins with. */
  get remainder(): { text: string; ending: Ending | undefined } {
    return { text: this.aside, ending: this.possible };
  }

  private count({ kind, name, attribute }: Tag): void {
    const { opened } = this;
    this.mentionsParameter ||= kind === "parameter";
    if (kind === "open" || kind === "speltOpen") opened.call++;
    else if (kind === "function" || kind === "parameter")
      opened[kind] += Number(attribute === this.opener.attribute);
    else {
      const closed = kind === "close" || name === "tool_call" ? "call" : name;
      if (closed === "call" || closed === "function" || closed === "parameter")
        opened[closed] = Math.max(0, opened[closed] - 1);
    }
  }

  private ending(text: string, tag: Tag, ownLine: boolean): Found<Ending> {
    const { opened } = this;
    const anyOpen = opened.call + opened.function + opened.parameter > 0;
    if (tag.kind === "parameter") {
      const forgotToClose = ownLine && !anyOpen && !this.possible && !tag.attribute && this.wanted(tag.name);
      return forgotToClose ? "sure" : undefined;
    }
    const proper = closesParameter(tag);
    if (!proper && (this.possible || !(closesCall(tag) && (ownLine || !this.framed)))) return undefined;
    const run = this.runFrom(text, tag);
    if (run === MAYBE) return run;
    const { tags, next } = run;
    const closed = tags.some(({ kind }) => kind === "close");
    const nested = proper ? opened.parameter > 0 : anyOpen;
    const inLine = this.framed && !ownLine && text[tag.end] !== "\n";
    if (inLine && !closed && next?.kind !== "end") return undefined;

    const sibling =
      proper && !closed && next?.kind === "parameter" && next.attribute === this.opener.attribute;
    // After a call that looked complete, stray closing tags are not enough to reopen it.
    if (this.possible && this.possible !== "nested" && !closed && !sibling) return undefined;
    if (sibling) {
      if (this.wanted(next.name)) return nested ? "nested" : "sure";
      if (tags.every(closesParameter)) return nested ? undefined : "sure";
    }
    const wholeCall = closed || tags.some(closesCall);
    if (next?.kind === "end" || next?.kind === "open" || (next?.kind === "function" && wholeCall))
      return nested ? "nested" : "sure";
    if (nested) return undefined;
    if (closed) return "closed";
    return proper && wholeCall ? "trailed" : undefined;
  }

  /** The closing tags from `first` on, and the tag after them. A further `</parameter>` makes `first` content. */
  private runFrom(text: string, first: Tag): { tags: Tag[]; next: Tag | undefined } | typeof MAYBE {
    const tags = [first];
    for (;;) {
      const next = nextTag(text, tags[tags.length - 1].end);
      if (next === MAYBE) return next;
      const doubled = tags.length === 1 && closesParameter(first) && !this.mentionsParameter;
      const goesOn =
        next?.kind === "close" || (next?.kind === "closer" && (doubled || !closesParameter(next)));
      if (!goesOn || tags.length === LONGEST_RUN) return { tags, next };
      tags.push(next);
    }
  }
}

function closesParameter({ kind, name }: Tag): boolean {
  return kind === "closer" && name === "parameter";
}

function closesCall({ kind, name }: Tag): boolean {
  return kind === "close" || (kind === "closer" && CALL_CLOSER.test(name));
}
