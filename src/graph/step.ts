import type { Phase, Region } from "./tensor.ts";

/** One row of a forward. Rows that only pad a bucket have `slot` -1, and no op stores state for them. */
export const ROW_FIELDS = ["slot", "segment", "index", "timeAt", "heightAt", "widthAt"] as const;

/**
 * A run of consecutive rows from one sequence. Unused segments have `rows` 0.
 *
 * - `start`: the cache index of the first row.
 * - `replay`: earlier rows that were kept but are not yet in the recurrent state.
 * - `commit`: the stored state ends up holding the first `start + commit` tokens, and the rest are only journalled.
 *   It is from 0 to `rows`, or else `-replay`, which leaves the stored state alone. settling.ts says how it is chosen.
 * - `bank`: which of the slot's two journals to read. The forward writes `nextBank`.
 * - `spare`: if not 0, a free slot, in which a lone sequence's decode forward may also leave the state after all its rows.
 * - `resumes`: if not 0, the spare slot in which the last forward left the state at `start`, so that nothing need be
 *   replayed. A back end heeds both of these or neither.
 */
export const SEGMENT_FIELDS = [
  "firstRow",
  "rows",
  "slot",
  "start",
  "replay",
  "commit",
  "bank",
  "spare",
  "resumes",
] as const;

export type RowRecord = Record<(typeof ROW_FIELDS)[number], number>;
export type SegmentRecord = Record<(typeof SEGMENT_FIELDS)[number], number>;

/** A forward with a negative `commit` appends to the journal that it reads. Any other writes the other one afresh. */
export function nextBank({ bank, commit }: Pick<SegmentRecord, "bank" | "commit">): number {
  return commit < 0 ? bank : 1 - bank;
}

/** A segment with its tokens, as the host describes it. */
export interface SegmentInput extends Omit<SegmentRecord, "firstRow" | "rows" | "spare" | "resumes"> {
  readonly spare?: number;
  readonly resumes?: number;
  readonly tokens: readonly number[];
  /** Time, height and width position of each row. Text leaves it out: all three are the cache index. */
  readonly positions?: readonly (readonly [number, number, number])[];
}

/** What a program is recorded for. Everything else about a forward is read from the step buffer. */
export interface StepShape {
  readonly phase: Phase;
  readonly rowCount: number;
  readonly segmentCount: number;
}

/** Where a program finds its forward. */
export interface Step extends StepShape {
  /** i32 [rowCount]. */
  readonly tokens: Region;
  /** [rowCount] records of ROW_FIELDS. */
  readonly rows: Region;
  /** [segmentCount] records of SEGMENT_FIELDS. */
  readonly segments: Region;
}

export function rowsIn(segments: readonly SegmentInput[]): number {
  return segments.reduce((sum, { tokens }) => sum + tokens.length, 0);
}

function wordOffsets({ rowCount, segmentCount }: StepShape) {
  const rows = rowCount;
  const segments = rows + rowCount * ROW_FIELDS.length;
  return { rows, segments, end: segments + segmentCount * SEGMENT_FIELDS.length };
}

export function stepBytes(shape: StepShape): number {
  return 4 * wordOffsets(shape).end;
}

export function stepIn({ buffer, offset }: Region, shape: StepShape): Step {
  const at = wordOffsets(shape);
  const region = (word: number): Region => ({ buffer, offset: offset + 4 * word });
  return {
    ...shape,
    tokens: region(0),
    rows: region(at.rows),
    segments: region(at.segments),
  };
}

/** The contents of a step buffer. Segments take consecutive rows, in order. A row before index 0 is padding. */
export function encodeStep(shape: StepShape, inputs: readonly SegmentInput[]): Int32Array {
  const at = wordOffsets(shape);
  const words = new Int32Array(at.end);
  let row = 0;
  for (const [segment, input] of inputs.entries()) {
    const record: SegmentRecord = {
      spare: 0,
      resumes: 0,
      ...input,
      firstRow: row,
      rows: input.tokens.length,
    };
    put(words, at.segments, segment, SEGMENT_FIELDS, record);
    for (const [i, token] of input.tokens.entries()) {
      const index = input.start + i;
      const [timeAt, heightAt, widthAt] = input.positions?.[i] ?? [index, index, index];
      words[row] = token;
      put(words, at.rows, row++, ROW_FIELDS, {
        slot: index < 0 ? -1 : input.slot,
        segment,
        index,
        timeAt,
        heightAt,
        widthAt,
      });
    }
  }
  for (; row < shape.rowCount; row++) words[at.rows + row * ROW_FIELDS.length] = -1;
  return words;
}

function put<F extends string>(
  words: Int32Array,
  base: number,
  index: number,
  fields: readonly F[],
  record: Record<F, number>,
): void {
  for (let i = 0; i < fields.length; i++) words[base + index * fields.length + i] = record[fields[i]];
}

export function decodeRecord<F extends string>(
  words: Int32Array,
  index: number,
  fields: readonly F[],
): Record<F, number> {
  const entries = fields.map((field, i) => [field, words[index * fields.length + i]]);
  return Object.fromEntries(entries) as Record<F, number>;
}
