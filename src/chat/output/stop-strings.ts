/** Passes text on as it streams, up to the first stop string. What may be the start of one is held back. */
export class StopStrings {
  /** The one that was met. */
  met: string | undefined;
  private held = "";

  constructor(private readonly stops: readonly string[]) {}

  /** Returns the text that is now known to hold no stop string. */
  push(more: string): string {
    if (this.met !== undefined) return "";
    const text = this.held + more;
    let [start, end] = [text.length, Number.POSITIVE_INFINITY];
    for (const stop of this.stops) {
      const at = text.indexOf(stop);
      if (at < 0 || at + stop.length > end || (at + stop.length === end && at > start)) continue;
      [start, end, this.met] = [at, at + stop.length, stop];
    }
    if (this.met === undefined)
      for (const stop of this.stops) start = Math.min(start, partialStart(text, stop));
    this.held = this.met === undefined ? text.slice(start) : "";
    return text.slice(0, start);
  }

  /** Returns what was held back. */
  flush(): string {
    const { held } = this;
    this.held = "";
    return held;
  }
}

/** Where the longest end of `text` that begins `stop` starts. */
function partialStart(text: string, stop: string): number {
  for (let at = text.indexOf(stop[0]); at >= 0; at = text.indexOf(stop[0], at + 1)) {
    if (stop.startsWith(text.slice(at))) return at;
  }
  return text.length;
}
