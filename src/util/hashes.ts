import { CHUNK_BYTES, InputFile } from "./files.ts";
import type { Job } from "./job.ts";

export function sha256(data: Uint8Array | string): string {
  return new Bun.CryptoHasher("sha256").update(data).digest("hex");
}

/** The sha256 of `chunks`, which hold `total` bytes. */
export function* hashJob(chunks: Iterable<Uint8Array>, total: number): Job<string> {
  const hasher = new Bun.CryptoHasher("sha256");
  let done = 0;
  for (const chunk of chunks) {
    hasher.update(chunk);
    done += chunk.length;
    yield { done, total, stage: "hashing" };
  }
  return hasher.digest("hex");
}

export function* hashFileJob(path: string): Job<string> {
  using file = new InputFile(path, "io_failure");
  return yield* hashJob(
    file.chunks(0, file.size, new Uint8Array(Math.min(CHUNK_BYTES, file.size))),
    file.size,
  );
}
