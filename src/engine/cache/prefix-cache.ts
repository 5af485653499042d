import { KV_BLOCK } from "../../graph/ops.ts";
import { EngineError } from "../../util/errors.ts";
import type { Engine } from "../engine.ts";
import type { Sequence } from "../sequence.ts";
import { sharedLength, type Text } from "./prefixes.ts";
import { type Snapshot, Snapshots } from "./snapshots.ts";

interface Entry {
  readonly text: Text;
  readonly snapshot: Snapshot;
  /** When it was last of use. 0 once its conversation has moved well past it. */
  used: number;
  /** Jobs that have started from it. A fork begins with one. */
  hits: number;
}

export interface Match {
  /** Tokens that need not be read. */
  readonly length: number;
  /** The furthest point at which the text parts from an earlier prompt. */
  readonly diverges: number;
  /** The entries that the text begins with, the longest first. */
  readonly entries: readonly Entry[];
}

/** With this many hits an entry is taken to be common to conversations, as a system prompt's is. */
const COMMON = 2;
/** The share of the entries that common ones can hold against any number of other jobs. */
const PROTECTED_SHARE = 1 / 4;

export function isOutOfMemory(error: unknown): boolean {
  return error instanceof EngineError && error.code === "out_of_memory";
}

/** Snapshots by the text that led to them. Their states have a budget, and their KV yields to running jobs. */
export class PrefixCache {
  readonly capacity: number;
  private readonly snapshots: Snapshots;
  private readonly entries = new Set<Entry>();
  private clock = 0;

  constructor(
    private readonly engine: Engine,
    drafted: boolean,
    budgetBytes: number,
  ) {
    this.snapshots = new Snapshots(engine, drafted);
    this.capacity = Math.floor(budgetBytes / this.snapshots.bytes);
  }

  get size(): number {
    return this.entries.size;
  }

  get bytes(): number {
    return this.entries.size * this.snapshots.bytes;
  }

  /** What the cache has of a text's first `most` tokens. */
  match(text: Text, most: number): Match {
    const lengths = new Map<Text, number>();
    const entries: Entry[] = [];
    let diverges = 0;
    for (const entry of this.entries) {
      const shared = lengths.get(entry.text) ?? sharedLength(text, entry.text);
      lengths.set(entry.text, shared);
      if (entry.snapshot.length <= Math.min(shared, most)) entries.push(entry);
      if (shared < entry.text.promptLength) diverges = Math.max(diverges, shared);
    }
    entries.sort((a, b) => b.snapshot.length - a.snapshot.length);
    return { length: entries[0]?.snapshot.length ?? 0, diverges, entries };
  }

  /** Gives an empty sequence room for the whole text, and the state of the match. If false, dispose of it. */
  restore(text: Text, { entries }: Match, sequence: Sequence): boolean {
    const [best] = entries;
    const tokens = text.tokens.length;
    if (!best) return this.reserve(sequence, tokens);
    this.snapshots.share(best.snapshot, sequence);
    // The entry's own last block has to stay until it has been copied.
    if (!this.engine.kv.couldHold(sequence.slot, tokens + KV_BLOCK) || !this.reserve(sequence, tokens, best))
      return false;
    this.snapshots.restore(best.snapshot, sequence);
    best.hits++;
    for (const passed of entries.slice(2)) passed.used = 0;
    this.touch(text, entries);
    return true;
  }

  /** Remembers a sequence that has read the start of `text`, unless there is no memory for that. */
  save(text: Text, sequence: Sequence, fork = false): void {
    if (this.capacity === 0 || sequence.length === 0) return;
    const { length, entries } = this.match(text, sequence.length);
    if (length === sequence.length) {
      this.touch(text, entries);
      return;
    }
    if (this.entries.size >= this.capacity) this.evict();
    for (;;) {
      try {
        const entry = { text, snapshot: this.snapshots.save(sequence), used: 0, hits: fork ? 1 : 0 };
        this.entries.add(entry);
        this.touch(text, [entry, ...entries]);
        return;
      } catch (error) {
        if (!isOutOfMemory(error)) throw error;
        if (!this.evict()) return;
      }
    }
  }

  /** Gives a sequence KV for `tokens` in all, at the cost of any entry but `spared`. False if that is too little. */
  reserve(sequence: Sequence, tokens: number, spared?: Entry): boolean {
    const { kv, geometry } = this.engine;
    if (tokens > geometry.maxPositions || !kv.couldHold(sequence.slot, tokens)) return false;
    for (;;) {
      try {
        if (tokens <= kv.room(sequence.slot)) {
          kv.reserve(sequence.slot, tokens);
          return true;
        }
      } catch (error) {
        if (!isOutOfMemory(error)) throw error;
        if (this.snapshots.freeSpare()) continue;
      }
      const frees = (entry: Entry): boolean =>
        entry !== spared && entry.snapshot.blocks.some((block) => !kv.isLent(block));
      if (!this.evict(frees)) return false;
    }
  }

  /** Gives some memory back to the device. False if the cache has none. */
  shrink(): boolean {
    return this.snapshots.freeSpare() || (this.evict() && this.snapshots.freeSpare());
  }

  /**
   * Renews a text's entries, the most valuable last: its branch points, its longest entry, and what other
   * conversations may begin with. A chat's last two branch points are its own.
   */
  private touch({ branchPoints }: Text, entries: readonly Entry[]): void {
    const points = entries.filter(({ snapshot }) => branchPoints.includes(snapshot.length)).reverse();
    const headEnd = branchPoints[Math.max(branchPoints.length - 3, 0)];
    const head = points.filter(({ snapshot }) => snapshot.length <= headEnd);
    const common = entries.filter(({ hits }) => hits >= COMMON);
    for (const entry of [...points, entries[0], ...common, ...head]) entry.used = ++this.clock;
  }

  /** Drops the least recently used entry, but the latest common ones only when nothing else is left. */
  private evict(among: (entry: Entry) => boolean = () => true): boolean {
    const recent = [...this.entries].sort((a, b) => b.used - a.used);
    const guarded = recent
      .filter(({ hits }) => hits >= COMMON)
      .slice(0, Math.ceil(PROTECTED_SHARE * this.capacity));
    const victim = [...guarded, ...recent.filter((entry) => !guarded.includes(entry))].findLast(among);
    if (!victim) return false;
    this.entries.delete(victim);
    this.snapshots.drop(victim.snapshot);
    return true;
  }
}
