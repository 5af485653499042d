/** Shorter matches are mostly chance, and a wrong guess wastes a wide pass. */
export const MIN_MATCH = 8;
/** The most tokens that it guesses in one of the scheduler's rounds. */
export const LOOKUP_DEPTH = 7;
const LONGEST_MATCH = 64;
const MOST_OCCURRENCES = 16;

/** Drafts without weights: when the text repeats itself, it probably goes on as it did before. */
export class PromptLookup {
  private readonly text: number[] = [];
  /** Where each run of MIN_MATCH tokens has ended, by its hash. */
  private readonly ends = new Map<number, number[]>();

  constructor(text: readonly number[] = []) {
    this.append(text);
  }

  get length(): number {
    return this.text.length;
  }

  append(tokens: readonly number[]): void {
    for (const token of tokens) {
      if (this.text.length >= MIN_MATCH) {
        const key = this.tailHash();
        const ends = this.ends.get(key) ?? [];
        if (ends.push(this.text.length) > MOST_OCCURRENCES) ends.shift();
        this.ends.set(key, ends);
      }
      this.text.push(token);
    }
  }

  /** Up to `most` tokens that followed the longest earlier match, as far as all such matches agree. */
  guess(most: number): number[] {
    const { text } = this;
    if (text.length < MIN_MATCH) return [];
    const matches = (this.ends.get(this.tailHash()) ?? []).map((end) => ({
      end,
      length: this.matchLength(end),
    }));
    const longest = Math.max(MIN_MATCH, ...matches.map(({ length }) => length));
    const ends = matches.filter(({ length }) => length === longest).map(({ end }) => end);
    const draft: number[] = [];
    // A match may run on into the draft itself, as it does in text with a short period.
    const at = (index: number): number => text[index] ?? draft[index - text.length];
    while (ends.length > 0 && draft.length < most) {
      const token = at(ends[0] + draft.length);
      if (ends.some((end) => at(end + draft.length) !== token)) break;
      draft.push(token);
    }
    return draft;
  }

  private tailHash(): number {
    const { text } = this;
    let hash = 0;
    for (let i = text.length - MIN_MATCH; i < text.length; i++)
      hash = (Math.imul(hash, 1000003) + text[i]) | 0;
    return hash;
  }

  private matchLength(end: number): number {
    const { text } = this;
    let length = 0;
    while (length < Math.min(end, LONGEST_MATCH) && text[end - 1 - length] === text[text.length - 1 - length])
      length++;
    return length;
  }
}
