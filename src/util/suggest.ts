import { closest, distance } from "fastest-levenshtein";

/** A sentence with a space before it, if `word` is a slip for one of `known` or the start of one. */
export function suggestion(word: string, known: readonly string[]): string {
  if (known.length === 0 || word.length > 100) return "";
  const nearest = closest(word, known);
  const meant =
    distance(word, nearest) <= Math.max(1, Math.min(word.length / 3, 3))
      ? nearest
      : known.find((name) => word.length > 3 && name.startsWith(word));
  return meant ? ` Did you mean ${meant}?` : "";
}
