// Cuts an answer into sections that can be lexed alone, so that a paint costs only as much as the last one.

/** Unicode keeps these noncharacters for a program's own use. */
const [TAB, EDGE] = ["\uFDD0", "\uFDD1"];
const FENCE = /^([ \t>]*(?:(?:[-*+]|\d+[.)])[ \t]+)?)(`{3,}(?=[^`]*$)|~{3,})/;
const ITEM = /^(?:[-*+]|\d+[.)])[ \t]/;
/** A list is cut between two items once it has this many lines. */
const LONG_LIST = 40;

/** The text of a code block, as it was before `sectionsOf`. */
export function restoredCode(text: string): string {
  return text.replaceAll(EDGE, "").replaceAll(TAB, "\t");
}

/**
 * A section ends at a blank line, unless a list or an indented block goes on after it. Within a list the lexer would
 * expand a code block's tabs and trim its lines, so those are hidden from it until `restoredCode`.
 */
export function sectionsOf(text: string, growing: boolean): string[] {
  const sections: string[][] = [[]];
  const lines = text.split(/\r\n?|\n/);
  let fence: { readonly indent: string; readonly marks: string } | undefined;
  for (const [i, line] of lines.entries()) {
    const section = sections[sections.length - 1];
    if (fence) {
      const { indent, marks } = fence;
      let shared = 0;
      while (shared < indent.length && line[shared] === indent[shared]) shared++;
      const code = line.slice(shared);
      const run = /^ {0,3}(`*|~*)[ \t]*$/.exec(code)?.[1];
      // The last line may be the start of the closing fence.
      const undecided = i === lines.length - 1 && (growing ? run !== undefined : code === "");
      if (run?.startsWith(marks)) {
        section.push(indent + marks);
        fence = undefined;
      } else if (!undecided) section.push(indent + EDGE + code.replaceAll("\t", TAB) + EDGE);
      continue;
    }
    const parts = ITEM.test(line)
      ? section.length >= LONG_LIST && section.some((earlier) => ITEM.test(earlier))
      : /^\S/.test(line) && i > 0 && lines[i - 1].trim() === "";
    if (parts) sections.push([line]);
    else section.push(line);
    const opening = FENCE.exec(line);
    if (opening) fence = { indent: opening[1].replace(/[^\s>]/g, " "), marks: opening[2] };
  }
  return sections.map((section) => section.join("\n"));
}
