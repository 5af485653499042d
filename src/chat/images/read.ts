import { type Image, TOKEN_PIXELS } from "../../model/vision/image.ts";
import { BoundedCache } from "../../util/bounded-cache.ts";
import { badImage } from "./container.ts";
import { decodeImage } from "./decode.ts";
import { resize, tokenGrid } from "./resize.ts";

export const MAX_IMAGE_BYTES = 32 * 2 ** 20;
const CACHE_BYTES = 64 * 2 ** 20;

/** By the file's hash. Chat clients send every image again with each turn. */
const cache = new BoundedCache<Image>(CACHE_BYTES);
/** Images are decoded one at a time, which bounds the memory that they take. */
let queue: Promise<unknown> = Promise.resolve();

async function prepare(file: Buffer): Promise<Image> {
  const bitmap = await decodeImage(file);
  const [rows, columns] = tokenGrid(bitmap.width, bitmap.height);
  const pixels = await resize(bitmap, columns * TOKEN_PIXELS, rows * TOKEN_PIXELS);
  const digest = new Bun.CryptoHasher("sha256").update(`${rows}x${columns}:`).update(pixels).digest("hex");
  return { rows, columns, pixels, digest };
}

/** A PNG, JPEG or WebP file as the model sees it. Results are shared: never change or transfer their pixels. */
export async function readImage(data: Uint8Array): Promise<Image> {
  if (data.length > MAX_IMAGE_BYTES) {
    throw badImage(
      `has ${data.length} bytes, and the limit is ${MAX_IMAGE_BYTES}`,
      "Scale it down, or use JPEG.",
    );
  }
  const key = Bun.SHA256.hash(data, "hex");
  const known = cache.get(key);
  if (known) return known;
  // The decoder reads from another thread, so it gets a copy that the caller cannot change.
  const file = Buffer.from(data);
  const image = queue.then(async () => {
    const made = cache.get(key) ?? (await prepare(file));
    cache.set(key, made, made.pixels.length);
    return made;
  });
  queue = image.catch(() => {});
  return await image;
}
