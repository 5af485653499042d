// No grammar can keep the items of a set apart, unless it can list them. So beside the matcher, the items of the set
// that is being written are noted, and a token that would complete one a second time is barred.

import type { Llguidance } from "./llguidance.ts";

/** Where the text of a set has come to. Items are compared as they are spelt, without spaces. */
interface Place {
  readonly item: string;
  /** Brackets that are open inside the item. */
  readonly depth: number;
  readonly inString: boolean;
  readonly escaped: boolean;
  /** The items that the last token completed, and whether it closed the set. */
  readonly completed: readonly string[];
  readonly closed: boolean;
}

const START: Place = { item: "", depth: 0, inString: false, escaped: false, completed: [], closed: false };
const BRACKET = 0x5b;
const QUOTE = 0x22;

export class SetGuard {
  private place: Place | undefined;
  private readonly items = new Set<string>();

  constructor(
    private readonly engine: Llguidance,
    private readonly matcher: number,
  ) {}

  /** Comes before the matcher takes the token. */
  take(token: number): void {
    const { engine } = this;
    const bytes = engine.vocabulary[token];
    if (this.place) this.goTo(after(this.place, bytes));
    for (let at = bytes.indexOf(BRACKET); at >= 0 && !this.place; at = bytes.indexOf(BRACKET, at + 1)) {
      const probe = [...engine.tokenize(bytes.subarray(0, at + 1)), engine.setProbe];
      if (engine.validate(this.matcher, probe) === probe.length)
        this.goTo(after(START, bytes.subarray(at + 1)));
    }
  }

  bars(token: number): boolean {
    const { place } = this;
    const bytes = this.engine.vocabulary[token];
    if (!place || this.items.size === 0 || (place.inString && !bytes.includes(QUOTE))) return false;
    return after(place, bytes).completed.some((item) => this.items.has(item));
  }

  /** Where only a repeat can follow, the mask stays as it is, and validation reports the fault. */
  narrow(mask: Int32Array): void {
    if (!this.place) return;
    const narrowed = mask.slice();
    for (let token = 0; token < this.engine.end; token++)
      if ((mask[token >> 5] >>> token) & 1 && this.bars(token)) narrowed[token >> 5] &= ~(1 << token);
    if (narrowed.some((word) => word !== 0)) mask.set(narrowed);
  }

  private goTo(place: Place): void {
    for (const item of place.completed) this.items.add(item);
    if (place.closed) this.items.clear();
    this.place = place.closed ? undefined : place;
  }
}

function after(from: Place, bytes: Uint8Array): Place {
  let { item, depth, inString, escaped } = from;
  const completed: string[] = [];
  for (const character of String.fromCharCode(...bytes)) {
    const closesSet = !inString && depth === 0 && character === "]";
    const divides = closesSet || (!inString && depth === 0 && character === ",");
    const blank = !inString && character <= " ";
    if (!divides && !blank) item += character;
    if (escaped) escaped = false;
    else if (character === '"') inString = !inString;
    else if (inString) escaped = character === "\\";
    else if (!closesSet) depth += Number("[{".includes(character)) - Number("]}".includes(character));
    if (item !== "" && !inString && depth === 0 && (divides || blank || '"]}'.includes(character))) {
      completed.push(item);
      item = "";
    }
    if (closesSet) return { ...START, completed, closed: true };
  }
  return { item, depth, inString, escaped, completed, closed: false };
}
