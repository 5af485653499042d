// What the vision tower takes from the host. Each has a row for a patch: token by token, and a token's four
// patches row by row.

import { VISION_WIDTH_STEP } from "../../graph/vision-ops.ts";
import { VISION_SETTINGS } from "../../weights/vision.ts";
import { type Image, TOKEN_PIXELS } from "./image.ts";
import type { Patches, Sparse } from "./slice.ts";

const { patch_size: PATCH, spatial_merge_size: MERGE, in_channels: CHANNELS } = VISION_SETTINGS;
export const TOKEN_PATCHES = MERGE ** 2;
const PATCH_LINE = PATCH * CHANNELS;
export const PATCH_VALUES = PATCH * PATCH_LINE;
/** A piece this small stays in the cache, and a GPU copies it while the next is made. A whole array would cost page faults. */
const PIECE_PATCHES = 64;
const ROPE_THETA = 1e4;

type Grid = Pick<Image, "rows" | "columns">;

/** Calls `visit` with each patch's row and column, and its index among `patches`. */
function eachPatch(
  { columns }: Grid,
  { first, count }: Patches,
  visit: (y: number, x: number, index: number) => void,
): void {
  for (let patch = first; patch < first + count; patch++) {
    const token = Math.floor(patch / TOKEN_PATCHES);
    const y = MERGE * Math.floor(token / columns) + (Math.floor(patch / MERGE) % MERGE);
    const x = MERGE * (token % columns) + (patch % MERGE);
    visit(y, x, patch - first);
  }
}

const LEVELS = Float32Array.from({ length: 256 }, (_, byte) => byte / 127.5 - 1);

function convertPatch(
  pixels: DataView,
  corner: number,
  stride: number,
  into: Float32Array,
  start: number,
): void {
  for (let line = start, from = corner; line < start + PATCH_VALUES; line += PATCH_LINE, from += stride) {
    for (let i = 0; i < PATCH_LINE; i += 4) {
      const bytes = pixels.getInt32(from + i, true);
      const to = line + i;
      into[to] = LEVELS[bytes & 255];
      into[to + 1] = LEVELS[(bytes >> 8) & 255];
      into[to + 2] = LEVELS[(bytes >> 16) & 255];
      into[to + 3] = LEVELS[bytes >>> 24];
    }
  }
}

/** [patches, PATCH_VALUES], from -1 to 1, in pieces that reuse one array. */
export function* patchValues(image: Image, { first, count }: Patches): Generator<Float32Array> {
  const stride = image.columns * TOKEN_PIXELS * CHANNELS;
  const pixels = new DataView(image.pixels.buffer, image.pixels.byteOffset, image.pixels.length);
  const piece = new Float32Array(PIECE_PATCHES * PATCH_VALUES);
  for (let done = 0; done < count; done += PIECE_PATCHES) {
    const patches = { first: first + done, count: Math.min(PIECE_PATCHES, count - done) };
    eachPatch(image, patches, (y, x, index) =>
      convertPatch(pixels, y * PATCH * stride + x * PATCH_LINE, stride, piece, index * PATCH_VALUES),
    );
    yield piece.subarray(0, patches.count * PATCH_VALUES);
  }
}

/** The entries of a square table of learned positions, padded to a width that `linear` takes. */
export function positionEntries(side: number): number {
  return VISION_WIDTH_STEP * Math.ceil(side ** 2 / VISION_WIDTH_STEP);
}

/**
 * Bilinear interpolation of that table over the image, from corner to corner, as a sparse matrix
 * [patches, positionEntries]. It has four cells for each patch, of which the unused are at place -1.
 */
export function positionShares(grid: Grid, patches: Patches, side: number): Sparse {
  const width = positionEntries(side);
  const places = new Int32Array(4 * patches.count);
  const values = new Float32Array(places.length);
  eachPatch(grid, patches, (y, x, index) => {
    const row = (y * (side - 1)) / (MERGE * grid.rows - 1);
    const column = (x * (side - 1)) / (MERGE * grid.columns - 1);
    for (let corner = 0; corner < 4; corner++) {
      const nearRow = Math.floor(row) + (corner >> 1);
      const nearColumn = Math.floor(column) + (corner & 1);
      const share = (1 - Math.abs(row - nearRow)) * (1 - Math.abs(column - nearColumn));
      places[4 * index + corner] = share > 0 ? index * width + nearRow * side + nearColumn : -1;
      values[4 * index + corner] = share;
    }
  });
  return { width, places, values };
}

/** [positions, 2 * each]: the cosines of a row's or a column's angles, and then their sines. */
function ropeTable(positions: number, each: number): Float32Array {
  const frequencies = Array.from({ length: each }, (_, i) => ROPE_THETA ** (-i / each));
  const table = new Float32Array(positions * 2 * each);
  for (let position = 0; position < positions; position++) {
    for (let i = 0; i < each; i++) {
      const angle = Math.fround(position * frequencies[i]);
      table[2 * each * position + i] = Math.cos(angle);
      table[2 * each * position + each + i] = Math.sin(angle);
    }
  }
  return table;
}

/** What `patchAttention` takes: the first half of the angles follow the row, and the rest the column. */
export function patchRope(grid: Grid, headDim: number): Float32Array {
  const each = headDim / 4;
  const table = ropeTable(MERGE * Math.max(grid.rows, grid.columns), each);
  const all = { first: 0, count: grid.rows * grid.columns * TOKEN_PATCHES };
  const into = new Float32Array(all.count * headDim);
  eachPatch(grid, all, (y, x, index) => {
    const start = index * headDim;
    for (let i = 0; i < each; i++) {
      into[start + i] = table[2 * each * y + i];
      into[start + each + i] = table[2 * each * x + i];
      into[start + 2 * each + i] = table[2 * each * y + each + i];
      into[start + 3 * each + i] = table[2 * each * x + each + i];
    }
  });
  return into;
}
