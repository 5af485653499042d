// A PDF takes as much time and memory as its author likes. So each is read in turn, on a thread that can be ended.

import { LRUCache } from "lru-cache";
import type { Limits } from "./limits.ts";

/** `fault` says why there is no text. */
export type FileText = { readonly text: string } | { readonly fault: string };

const WATCH_MS = 20;
/** A limit may have been passed only because the process was busy with other work. */
const FAULT_MS = 60_000;

/** A conversation sends its files again with every turn. */
const known = new LRUCache<string, FileText>({
  maxSize: 32e6,
  sizeCalculation: (read, key) => 2 * (key.length + ("text" in read ? read.text : read.fault).length),
});
let queue: Promise<unknown> = Promise.resolve();

export async function pdfText(
  data: Uint8Array,
  cacheSalt: string,
  limits: Limits,
  signal: AbortSignal,
): Promise<FileText> {
  const key = new Bun.CryptoHasher("sha256").update(JSON.stringify(cacheSalt)).update(data).digest("base64");
  const cached = known.get(key);
  if (cached) return cached;
  const reading = queue.then(() => read(data, limits, signal));
  queue = reading.catch(() => {});
  const result = await reading;
  known.set(key, result, "fault" in result ? { ttl: FAULT_MS } : {});
  return result;
}

async function read(data: Uint8Array, { pdfMs, pdfBytes }: Limits, signal: AbortSignal): Promise<FileText> {
  signal.throwIfAborted();
  const began = performance.now();
  let least = process.memoryUsage.rss();
  const { promise, resolve, reject } = Promise.withResolvers<{ pages?: string[]; fault?: string }>();
  // tools/build.ts gives the executable an entry of the same name.
  const worker = new Worker(new URL("./pdf-worker.ts", import.meta.url));
  const watch = setInterval(() => {
    if (signal.aborted) reject(signal.reason);
    if (performance.now() - began > pdfMs) resolve({ fault: `it takes over ${pdfMs} ms` });
    const resident = process.memoryUsage.rss();
    least = Math.min(least, resident);
    if (resident - least > pdfBytes) resolve({ fault: `it takes over ${pdfBytes} bytes of memory` });
  }, WATCH_MS);
  worker.onmessage = (message) => resolve(message.data);
  worker.onerror = ({ message }) => reject(new Error(`The thread that reads PDFs stopped: ${message}`));
  worker.postMessage(data);
  const { pages = [], fault } = await promise.finally(() => {
    clearInterval(watch);
    worker.terminate();
  });
  if (fault) return { fault: fault.replace(/\.$/, "") };
  if (pages.every((page) => page.trim() === "")) return { fault: "it has no text, and may be a scan" };
  const marked = pages.map((page, i) =>
    page.trim() ? `[Page ${i + 1}]\n${page}` : `[Page ${i + 1} has no text]`,
  );
  return { text: `[The text of a PDF, without its images]\n${marked.join("\n\n")}` };
}
