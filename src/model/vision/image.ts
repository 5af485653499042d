/** Pixels on each side of the square that becomes one token: 2 x 2 patches of 16. */
export const TOKEN_PIXELS = 32;
/** A larger image is scaled down. A 1920 x 1080 screen just fits. */
export const MAX_IMAGE_TOKENS = 2048;

/** An image as the vision tower takes it. It fills `rows * columns` tokens, row by row. */
export interface Image {
  readonly rows: number;
  readonly columns: number;
  /** RGB bytes, [rows * TOKEN_PIXELS, columns * TOKEN_PIXELS, 3]. */
  readonly pixels: Uint8Array;
  /** SHA-256 of the size and the pixels, in hex. */
  readonly digest: string;
}

export interface ImageEncoder {
  /** [rows * columns, hidden], which stand in for embeddings at the start of the residual stream. */
  encode(image: Image): Float32Array;
}
