import { KV_BLOCK } from "../../../graph/ops.ts";
import { settledByPrefill } from "../../../graph/settling.ts";
import type { Engine } from "../../engine.ts";
import type { Sequence } from "../../sequence.ts";
import type { CacheFolder } from "./folder.ts";
import type { Piece, StoredPrefix } from "./pieces.ts";
import { type Holder, placesOf } from "./spans.ts";

/** The disk's speed is judged after this long, and prefill must promise to be this many times faster. */
const [TRIAL_MS, MARGIN] = [250, 2];

/** After `damaged` or `slow` the sequence holds a part of the prefix, and must be closed. */
export type RestoreStatus = "unfinished" | "done" | "damaged" | "slow";

/** Reads a stored prefix into a sequence that has the KV for it, a few files at each step. */
export class Restore {
  readonly length: number;
  private readonly unread: Piece[];
  private readonly holder: Holder;
  private readonly staging: Buffer;
  private readonly spent = { ms: 0, bytes: 0 };

  constructor(
    private readonly engine: Engine,
    private readonly folder: CacheFolder,
    private readonly scope: string,
    { length, pieces }: StoredPrefix,
    private readonly sequence: Sequence,
  ) {
    this.length = length;
    // What the memory cache gave the sequence is shared, up to its last block.
    const shared = Math.max(Math.ceil(sequence.length / KV_BLOCK) - 1, 0);
    this.unread = pieces.filter(({ kind, to }) => kind === "state" || to > shared);
    const { slot } = sequence;
    this.holder = { blocks: engine.kv.blocksOf(slot), state: engine.model.stateOf(slot, 0), shared };
    this.staging = Buffer.allocUnsafeSlow(Math.max(...this.unread.map(({ bytes }) => bytes)));
  }

  /** Reads for about `ms`, and one file at least. `msPerRow` is what prefill has been taking. */
  step(now: () => number, ms: number, msPerRow = Number.POSITIVE_INFINITY): RestoreStatus {
    const { unread, spent, sequence, length } = this;
    const until = spent.ms + ms;
    do {
      const [piece, began] = [unread[0], now()];
      if (!this.read(piece)) return "damaged";
      unread.shift();
      spent.ms += now() - began;
      spent.bytes += piece.bytes;
      const msLeft = (unread.reduce((sum, { bytes }) => sum + bytes, 0) * spent.ms) / spent.bytes;
      if (spent.ms > TRIAL_MS && msLeft > MARGIN * msPerRow * (length - sequence.length)) return "slow";
    } while (unread.length > 0 && spent.ms < until);
    if (unread.length > 0) return "unfinished";
    const settled = settledByPrefill(this.engine.backend.settling, length);
    sequence.resume({ length, settled, bank: 0, phase: "prefill" });
    return "done";
  }

  private read(piece: Piece): boolean {
    const { kv, backend } = this.engine;
    const file = this.staging.subarray(0, piece.bytes);
    if (!this.folder.read(this.scope, piece.name, piece.label, file)) return false;
    for (const [span, bytes] of placesOf(piece, file.subarray(piece.label.length), kv, this.holder))
      backend.write(span, bytes);
    return true;
  }
}
