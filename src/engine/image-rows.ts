import type { Position } from "../model/drafters/drafter.ts";
import { EngineError } from "../util/errors.ts";

/** A grid of `rows * columns` tokens, from `start` on, whose embeddings give way to an image's features. */
export interface ImageSpan {
  readonly start: number;
  readonly rows: number;
  readonly columns: number;
}

export interface ImageInput extends ImageSpan {
  /** [rows * columns, hidden]. Called when a forward first reaches the image. It may run programs of its own. */
  features(): Float32Array;
}

/** An image's features that take the place of embeddings in a forward, from its `row` on. */
export interface Overlay {
  readonly row: number;
  readonly features: Float32Array;
}

export const endOf = ({ start, rows, columns }: ImageSpan): number => start + rows * columns;

export function checkImages(images: readonly ImageSpan[], tokens: number): void {
  let free = 0;
  for (const image of images) {
    const { start, rows, columns } = image;
    const whole = [start, rows, columns].every(Number.isInteger) && rows > 0 && columns > 0;
    if (!whole || start < free || endOf(image) > tokens) {
      throw new EngineError(
        "bad_request",
        `An image of ${rows} x ${columns} tokens cannot start at token ${start}. ` +
          `Give images in order, apart, and within the ${tokens} tokens.`,
      );
    }
    free = endOf(image);
  }
}

/** The images of one sequence: where they put its rows, and what those rows read. */
export class ImageRows {
  /** Kept while the image straddles forwards. */
  private current: { readonly image: ImageInput; readonly features: Float32Array } | undefined;

  constructor(
    private readonly images: readonly ImageInput[],
    private readonly hidden: number,
  ) {}

  /** An image has one time, spreads over height and width, and uses up as many positions as its longer side. */
  readonly positionAt = (index: number): Position => {
    let saved = 0;
    for (const image of this.images) {
      const { start, rows, columns } = image;
      if (index < start) break;
      if (index < endOf(image)) {
        const [corner, cell] = [start - saved, index - start];
        return [corner, corner + Math.floor(cell / columns), corner + (cell % columns)];
      }
      saved += rows * columns - Math.max(rows, columns);
    }
    return [index - saved, index - saved, index - saved];
  };

  /** For the images among `count` tokens from `start`, the first of which is `firstRow` of a forward. */
  overlay(start: number, count: number, firstRow: number): Overlay[] {
    const { hidden } = this;
    const met = this.images.filter((image) => image.start < start + count && endOf(image) > start);
    return met.map((image) => {
      const [from, to] = [Math.max(start, image.start), Math.min(start + count, endOf(image))];
      const all = this.featuresOf(image);
      this.current = to < endOf(image) ? { image, features: all } : undefined;
      return {
        row: firstRow + from - start,
        features: all.subarray((from - image.start) * hidden, (to - image.start) * hidden),
      };
    });
  }

  private featuresOf(image: ImageInput): Float32Array {
    if (this.current?.image === image) return this.current.features;
    const features = image.features();
    const wanted = image.rows * image.columns * this.hidden;
    if (features.length === wanted) return features;
    throw new EngineError(
      "bad_checkpoint",
      `The vision tower gave ${features.length} numbers for an image, and the model takes ${wanted}. ` +
        "Use the tower that was made for this model.",
    );
  }
}
