import type { Backend } from "../../graph/backend.ts";
import type { Feed } from "../../graph/feed.ts";
import { type Graph, rowsOf, tensor } from "../../graph/graph.ts";
import type { Rows } from "../../graph/ops.ts";
import type { SegmentInput } from "../../graph/step.ts";
import { type DeviceBuffer, MAX_SEGMENT_ROWS, type Region, type Tensor } from "../../graph/tensor.ts";
import { type DraftBatch, type Drafter, indexPerRow } from "../../model/drafters/drafter.ts";
import type { SlotSpec, State } from "../../model/state.ts";

/** By default, the tokens that a sequence may add without its drafter before that must catch up. */
export const BACKLOG_ROWS = MAX_SEGMENT_ROWS;
/** The rows of the programs that catch up. On a CPU padding costs as much as real rows. */
export const CATCH_UP_ROWS = [4, 16, MAX_SEGMENT_ROWS];

const BACKLOG = "backlog";

/** The drafter catches up before a snapshot, which therefore leaves this out. */
export function declareBacklog(streams: number, hidden: number, rows: number): SlotSpec {
  return { name: BACKLOG, kind: "derived", bytes: 4 * rows * streams * hidden };
}

/**
 * What the drafter would have read of plain steps and lookup's. Taking in one row costs a pass over some of its
 * weights, and so does taking in many, so the rows wait here. A stream that is not drafting then loses
 * almost nothing, and can start again at any time.
 */
export class Backlog {
  /** [slot, position % capacity, entry of `drafter.reads`, hidden]. */
  private readonly buffer: DeviceBuffer;

  constructor(
    private readonly backend: Backend,
    private readonly drafter: Drafter,
    private readonly hidden: number,
    readonly capacity: number,
    state: State,
  ) {
    this.buffer = state.buffer(BACKLOG);
  }

  /** Records the ops that set aside the rows of a forward. */
  keep(g: Graph, feed: Feed<DraftBatch>, stream: readonly Tensor[]): void {
    const { rows } = stream[0];
    const places = this.places(feed, rows);
    for (const [entry, index] of this.drafter.reads.entries()) {
      g.copyRows(rowsOf(stream[index]), this.rows(places, entry), rows, this.hidden);
    }
  }

  /** Records the ops by which the drafter takes in one segment of rows that were set aside. */
  catchUp(g: Graph, feed: Feed<DraftBatch>, rows: number): void {
    const rowCount = this.backend.bucket(rows, "decode");
    const step = feed.step({ phase: "decode", rowCount, segmentCount: 1 }, ({ segments }) => segments);
    const places = this.places(feed, rowCount);
    const seen = this.drafter.reads.map((_, entry) => {
      const x = tensor(rowCount, this.hidden);
      g.copyRows(this.rows(places, entry), rowsOf(x), rowCount, this.hidden);
      return x;
    });
    this.drafter.observe(g, feed, step, seen);
  }

  private places(feed: Feed<DraftBatch>, rowCount: number): Region {
    const placeOf = ({ slot, start }: SegmentInput, i: number): number =>
      slot * this.capacity + ((start + i) % this.capacity);
    return indexPerRow(feed, rowCount, placeOf);
  }

  private rows(indices: Region, entry: number): Rows {
    const stride = this.drafter.reads.length * this.hidden;
    return { place: { buffer: this.buffer, offset: 0 }, stride, column: entry * this.hidden, indices };
  }
}
