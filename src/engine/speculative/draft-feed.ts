import type { Backend } from "../../graph/backend.ts";
import { type Feed, FeedLayout } from "../../graph/feed.ts";
import { type Graph, rowsOf } from "../../graph/graph.ts";
import type { Rows } from "../../graph/ops.ts";
import { rowsIn, type Step } from "../../graph/step.ts";
import type { Region, Tensor } from "../../graph/tensor.ts";
import type { DraftBatch, DraftShape } from "../../model/drafters/drafter.ts";

/** Far more than the steps and sample records of the widest draft take. */
const BYTES = 2 ** 17;

export interface VerifiedBatch extends DraftBatch {
  /** To queue the next draft of a lone stream: what that draft is, for each number of these that may be accepted. */
  readonly ahead?: readonly DraftBatch[];
}

/**
 * The feed of the drafter's programs, which begins with the anchors and their drafts. The target's forward takes its
 * drafts from here. It can also leave the next draft's feed here, so that this is queued before the host has
 * read the forward's result, and the device does not wait for the host:
 *
 *     device  | verify n          | draft n+1                | verify n+1 ...
 *     host      queues draft n+1    reads n, queues verify n+1
 */
export class DraftFeed {
  /** i32 [streams, 1 + depth]. */
  readonly tokens: Region;

  constructor(backend: Backend) {
    this.tokens = { buffer: backend.allocate(BYTES), offset: 0 };
  }

  layout({ streams, depth }: DraftShape): FeedLayout<DraftBatch> {
    const feed = new FeedLayout<DraftBatch>(this.tokens.buffer);
    feed.integers(streams * (1 + depth), ({ drafted }) => drafted.flatMap(({ tokens }) => tokens));
    return feed;
  }

  /** Records the copy of the drafts of up to `streams` streams into the target's step. */
  take(g: Graph, feed: Feed<DraftBatch>, step: Step, { streams, depth }: DraftShape): void {
    const indices = feed.integers(streams, ({ segments, drafted }) => {
      const firstRows = new Int32Array(streams).fill(-1);
      firstRows.set(drafted.map((segment) => rowsIn(segments.slice(0, segments.indexOf(segment)))));
      return firstRows;
    });
    const drafts = { place: this.tokens, stride: 1 + depth, column: 1 };
    g.copyRows(drafts, { place: step.tokens, stride: 1, column: 1, indices }, streams, depth);
  }

  /**
   * Records the ops that write the next draft's feed, laid out as `next`. The host encodes one for each outcome,
   * and the device picks among them and fills in the anchor from the tokens that were `chosen`.
   */
  refill(
    g: Graph,
    feed: Feed<VerifiedBatch>,
    step: Step,
    chosen: Tensor,
    depth: number,
    next: FeedLayout<DraftBatch>,
  ): void {
    const words = next.length;
    const outcomes = feed.integers((1 + depth) * words, ({ ahead = [] }) => {
      const table = new Int32Array(ahead.length * words);
      for (const [accepted, batch] of ahead.entries()) table.set(next.encode(batch), accepted * words);
      return table;
    });
    const indices = g.accept(chosen, step.tokens, depth);
    const from = (column: number): Rows => ({ place: this.tokens, stride: 0, column });
    g.copyRows({ place: outcomes, stride: words, column: 1, indices }, from(1), 1, words - 1);
    g.copyRows({ ...rowsOf(chosen), indices }, from(0), 1, 1);
  }
}
