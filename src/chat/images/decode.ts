import { promisify } from "node:util";
import { inflate } from "node:zlib";
import { messageOf } from "../../util/errors.ts";
import { type Bitmap, eachRow } from "./bitmap.ts";
import { badImage, containerOf, corrupt, pngChunks } from "./container.ts";
import { orientationOf, placementOf } from "./orientation.ts";

export const MAX_IMAGE_PIXELS = 8192 * 8192;
export const MAX_ASPECT_RATIO = 200;

function checkSize(width: number, height: number): void {
  const size = `is ${width} x ${height} pixels`;
  if (width * height > MAX_IMAGE_PIXELS) {
    throw badImage(`${size}, and the limit is ${MAX_IMAGE_PIXELS} in all`, "Scale it down.");
  }
  if (Math.max(width, height) > MAX_ASPECT_RATIO * Math.min(width, height)) {
    throw badImage(`${size}, and one side may be at most ${MAX_ASPECT_RATIO} times the other`, "Crop it.");
  }
}

/**
 * Bun.Image gives no raw pixels, but its uncompressed PNG is rows of RGBA, each behind a filter byte of 0.
 * Unwrapping that here keeps all the work off this thread, which no PNG library does.
 */
async function scanlinesOf(png: Buffer): Promise<Buffer> {
  const parts = [...pngChunks(png)].filter(({ type }) => type === "IDAT").map(({ body }) => body);
  return await promisify(inflate)(Buffer.concat(parts), { chunkSize: png.length + 64 });
}

/** The image upright, with white behind whatever is transparent. */
export async function decodeImage(file: Buffer, signal?: AbortSignal): Promise<Bitmap> {
  const { format, exif } = containerOf(file);
  const refuse = (error: unknown): never => {
    throw corrupt(format, messageOf(error), error);
  };
  const open = (maxPixels: number) => new Bun.Image(file, { autoOrient: false, maxPixels });
  const stored = await open(Number.MAX_SAFE_INTEGER).metadata().catch(refuse);
  checkSize(stored.width, stored.height);
  const png = await open(MAX_IMAGE_PIXELS).png({ compressionLevel: 0 }).buffer().catch(refuse);
  signal?.throwIfAborted();
  const lines = await scanlinesOf(png);

  const { width, height, origin, across, down } = placementOf(
    orientationOf(exif),
    stored.width,
    stored.height,
  );
  const pixels = new Uint8Array(3 * width * height);
  const stride = 1 + 4 * stored.width;
  await eachRow(stored.height, signal, (y) => {
    const line = lines.subarray(y * stride, (y + 1) * stride);
    if (line[0] !== 0 || lines.length !== stored.height * stride) {
      throw new Error(`Bun ${Bun.version} wrote a PNG that is not plain RGBA.`);
    }
    layOverWhite(line, pixels, 3 * (origin + y * down), 3 * across);
  });
  return { width, height, pixels };
}

function layOverWhite(line: Uint8Array, pixels: Uint8Array, first: number, step: number): void {
  for (let from = 1, to = first; from < line.length; from += 4, to += step) {
    const alpha = line[from + 3];
    for (let channel = 0; channel < 3; channel++) {
      const value = line[from + channel];
      pixels[to + channel] = alpha === 255 ? value : 255.5 - (alpha * (255 - value)) / 255;
    }
  }
}
