import type { Position } from "../drafters/drafter.ts";
import { EngineError } from "../errors.ts";

/** A grid of `rows * columns` tokens, from `start` on, whose embeddings give way to a picture's features. */
export interface PictureSpan {
  readonly start: number;
  readonly rows: number;
  readonly columns: number;
}

export interface PictureInput extends PictureSpan {
  /** [rows * columns, hidden]. Called when a pass first reaches the picture. It may run programs of its own. */
  features(): Float32Array;
}

/** What takes the place of some embeddings in a pass. */
export interface Overlay {
  /** [rows of the pass, hidden]. */
  readonly features: Float32Array;
  /** Each row's own number if it is replaced, and otherwise -1. */
  readonly rows: readonly number[];
}

const endOf = ({ start, rows, columns }: PictureSpan): number => start + rows * columns;

export function checkPictures(pictures: readonly PictureSpan[], tokens: number): void {
  let free = 0;
  for (const picture of pictures) {
    const { start, rows, columns } = picture;
    const whole = [start, rows, columns].every(Number.isInteger) && rows > 0 && columns > 0;
    if (!whole || start < free || endOf(picture) > tokens) {
      throw new EngineError(
        "bad_request",
        `A picture of ${rows} x ${columns} tokens cannot start at token ${start}. ` +
          `Give pictures in order, apart, and within the ${tokens} tokens.`,
      );
    }
    free = endOf(picture);
  }
}

/** The pictures of one sequence: where they put its rows, and what those rows read. */
export class PictureRows {
  /** Kept while the picture straddles passes. */
  private current: { readonly picture: PictureInput; readonly features: Float32Array } | undefined;

  constructor(
    private readonly pictures: readonly PictureInput[],
    private readonly hidden: number,
  ) {}

  /** A picture has one time, spreads over height and width, and uses up as many positions as its longer side. */
  readonly positionAt = (index: number): Position => {
    let saved = 0;
    for (const picture of this.pictures) {
      const { start, rows, columns } = picture;
      if (index < start) break;
      if (index < endOf(picture)) {
        const [corner, cell] = [start - saved, index - start];
        return [corner, corner + Math.floor(cell / columns), corner + (cell % columns)];
      }
      saved += rows * columns - Math.max(rows, columns);
    }
    return [index - saved, index - saved, index - saved];
  };

  /** For a pass over `count` tokens from `start`, if any of them is a picture's. */
  overlay(start: number, count: number): Overlay | undefined {
    const { hidden } = this;
    const met = this.pictures.filter((picture) => picture.start < start + count && endOf(picture) > start);
    if (met.length === 0) return undefined;
    const features = new Float32Array(count * hidden);
    const rows = new Array<number>(count).fill(-1);
    for (const picture of met) {
      const [from, to] = [Math.max(start, picture.start), Math.min(start + count, endOf(picture))];
      const all = this.featuresOf(picture);
      features.set(
        all.subarray((from - picture.start) * hidden, (to - picture.start) * hidden),
        (from - start) * hidden,
      );
      for (let row = from - start; row < to - start; row++) rows[row] = row;
      this.current = to < endOf(picture) ? { picture, features: all } : undefined;
    }
    return { features, rows };
  }

  private featuresOf(picture: PictureInput): Float32Array {
    if (this.current?.picture === picture) return this.current.features;
    const features = picture.features();
    const wanted = picture.rows * picture.columns * this.hidden;
    if (features.length === wanted) return features;
    throw new EngineError(
      "bad_checkpoint",
      `The vision tower gave ${features.length} numbers for a picture, and the model takes ${wanted}. ` +
        "Use the tower that was made for this model.",
    );
  }
}
