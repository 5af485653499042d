const NEWLINE = 0x0a;

/** Stands for a line that was dropped unread. */
export interface OverlongLine {
  readonly bytes: number;
}

export type Line = string | OverlongLine;

export function isBlank(line: Line): boolean {
  return typeof line === "string" && line.trim() === "";
}

/** Splits UTF-8 into lines, the last of which needs no newline. Never holds more than `maxBytes` of one. */
export async function* readLines(chunks: AsyncIterable<Uint8Array>, maxBytes: number): AsyncGenerator<Line> {
  const decoder = new TextDecoder();
  let parts: Uint8Array[] = [];
  let bytes = 0;
  const add = (part: Uint8Array): void => {
    bytes += part.length;
    if (bytes <= maxBytes) parts.push(part);
  };
  const take = (): Line => {
    const line = bytes > maxBytes ? { bytes } : decoder.decode(Buffer.concat(parts));
    parts = [];
    bytes = 0;
    return line;
  };
  for await (const chunk of chunks) {
    let start = 0;
    for (let end = chunk.indexOf(NEWLINE); end >= 0; end = chunk.indexOf(NEWLINE, start)) {
      add(chunk.subarray(start, end));
      start = end + 1;
      yield take();
    }
    // The source may reuse its buffer for the next chunk.
    if (start < chunk.length) add(Uint8Array.prototype.slice.call(chunk, start));
  }
  if (bytes > 0) yield take();
}
