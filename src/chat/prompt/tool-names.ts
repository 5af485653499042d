import { spellingOf } from "../../weights/byte-level.ts";
import type { Constraint } from "../output/reply-guide.ts";
import type { Vocabulary } from "../vocabulary.ts";

const TAG_END = spellingOf(">\n");

/** Holds the rest of `<function` to `=NAME>` and a newline, for one of the names. */
export class ToolNames implements Constraint {
  /** What is left to write of each name that is still possible. */
  private rests: string[];

  constructor(
    names: Iterable<string>,
    private readonly vocabulary: Vocabulary,
  ) {
    this.rests = [...names].map((name) => `=${spellingOf(name)}${TAG_END}`);
  }

  allows(token: number): boolean {
    const spelling = this.vocabulary.spellings[token];
    return spelling !== "" && this.rests.some((rest) => rest.startsWith(spelling));
  }

  allowed(): Int32Array {
    const starts = new Set(this.rests.flatMap((rest) => Array.from(rest, (_, i) => rest.slice(0, i + 1))));
    return this.vocabulary.mask((token) => starts.has(this.vocabulary.spellings[token]));
  }

  take(token: number): boolean {
    const spelling = this.vocabulary.spellings[token];
    this.rests = this.rests
      .filter((rest) => rest.startsWith(spelling))
      .map((rest) => rest.slice(spelling.length));
    return this.rests.some((rest) => rest.length >= TAG_END.length);
  }

  [Symbol.dispose](): void {}
}
