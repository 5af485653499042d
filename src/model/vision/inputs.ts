// What the vision tower takes from the host. Each has a row for a patch: token by token, and a token's four
// patches row by row.

import { VISION_SETTINGS } from "../../weights/vision.ts";
import { type Image, TOKEN_PIXELS } from "./image.ts";
import type { Patches } from "./slice.ts";

const { patch_size: PATCH, spatial_merge_size: MERGE, in_channels: CHANNELS } = VISION_SETTINGS;
export const TOKEN_PATCHES = MERGE ** 2;
export const PATCH_VALUES = PATCH * PATCH * CHANNELS;
const ROPE_THETA = 1e4;

type Grid = Pick<Image, "rows" | "columns">;

/** `fill` gets each patch's row and column, and the part of the result that is its own. */
function byPatch(
  { columns }: Grid,
  { first, count }: Patches,
  width: number,
  fill: (y: number, x: number, into: Float32Array) => void,
): Float32Array {
  const all = new Float32Array(count * width);
  for (let patch = first; patch < first + count; patch++) {
    const token = Math.floor(patch / TOKEN_PATCHES);
    const y = MERGE * Math.floor(token / columns) + (Math.floor(patch / MERGE) % MERGE);
    const x = MERGE * (token % columns) + (patch % MERGE);
    fill(y, x, all.subarray((patch - first) * width, (patch - first + 1) * width));
  }
  return all;
}

const LEVELS = Float32Array.from({ length: 256 }, (_, byte) => byte / 127.5 - 1);

/** [patches, PATCH_VALUES], from -1 to 1. */
export function patchValues(image: Image, patches: Patches): Float32Array {
  const { pixels, columns } = image;
  const line = PATCH * CHANNELS;
  const stride = columns * TOKEN_PIXELS * CHANNELS;
  return byPatch(image, patches, PATCH_VALUES, (y, x, into) => {
    for (let to = 0, from = y * PATCH * stride + x * line; to < PATCH_VALUES; to += line, from += stride)
      for (let i = 0; i < line; i++) into[to + i] = LEVELS[pixels[from + i]];
  });
}

/** The point `index` of `count` that are spread evenly from the first of `entries` to the last. */
function interpolate(
  entries: readonly Float32Array[],
  index: number,
  count: number,
  into: Float32Array,
): Float32Array {
  const place = (index * (entries.length - 1)) / (count - 1);
  const [before, after, share] = [entries[Math.floor(place)], entries[Math.ceil(place)], place % 1];
  for (let i = 0; i < into.length; i++) into[i] = before[i] + share * (after[i] - before[i]);
  return into;
}

/** The learned positions, `table[row][column]`, stretched over the image from corner to corner. */
export function patchPositions(
  grid: Grid,
  patches: Patches,
  table: readonly (readonly Float32Array[])[],
): Float32Array {
  const width = table[0][0].length;
  const across = MERGE * grid.columns;
  const columns = Array.from({ length: across }, (_, x) =>
    table.map((row) => interpolate(row, x, across, new Float32Array(width))),
  );
  return byPatch(grid, patches, width, (y, x, into) => interpolate(columns[x], y, MERGE * grid.rows, into));
}

/** What `patchAttention` takes: the first half of the angles follow the row, and the rest the column. */
export function patchTurns(grid: Grid, headDim: number): Float32Array {
  const each = headDim / 4;
  const turns = Array.from({ length: MERGE * Math.max(grid.rows, grid.columns) }, (_, position) => {
    const angles = Float32Array.from({ length: each }, (_, i) => position * ROPE_THETA ** (-i / each));
    return { cosines: angles.map(Math.cos), sines: angles.map(Math.sin) };
  });
  const all = { first: 0, count: grid.rows * grid.columns * TOKEN_PATCHES };
  return byPatch(grid, all, headDim, (y, x, into) => {
    into.set(turns[y].cosines);
    into.set(turns[x].cosines, each);
    into.set(turns[y].sines, 2 * each);
    into.set(turns[x].sines, 3 * each);
  });
}
