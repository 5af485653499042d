import { EngineError, type ErrorCode } from "./errors.ts";
import { formatBytes, InputFile } from "./files.ts";

/** Far more than the longest context holds. */
export const MAX_TEXT_BYTES = 16e6;

export type Encoding = "utf-8" | "utf-16le" | "utf-16be";

export const NOT_UNICODE = "is neither UTF-8 nor UTF-16 text";

/** Decodes by the byte-order mark, or without one as `unmarked`. Throws on bytes that are not such text. */
export function decodeUnicode(bytes: Uint8Array, unmarked: Encoding = "utf-8"): string {
  const mark = bytes.subarray(0, 2).toHex();
  const encoding = mark === "fffe" ? "utf-16le" : mark === "feff" ? "utf-16be" : unmarked;
  return new TextDecoder(encoding, { fatal: true }).decode(bytes);
}

export function readText(path: string, errorCode: ErrorCode = "bad_argument"): string {
  using file = new InputFile(path, errorCode);
  if (file.size <= MAX_TEXT_BYTES) return decodeText(file.read(0, file.size), path, errorCode);
  throw new EngineError(
    errorCode,
    `${path} is over the limit of ${formatBytes(MAX_TEXT_BYTES)} for a text file. Check that it is the right file.`,
  );
}

/** UTF-8, or UTF-16 with its mark. `source` names the bytes in an error. */
export function decodeText(bytes: Buffer, source: string, errorCode: ErrorCode = "bad_argument"): string {
  const refuse = (fault: string, cause?: unknown): EngineError =>
    new EngineError(errorCode, `${source} ${fault}. Save it as UTF-8.`, { cause });
  let text: string;
  try {
    text = decodeUnicode(bytes);
  } catch (cause) {
    throw refuse(NOT_UNICODE, cause);
  }
  if (text.includes("\0")) throw refuse("holds zero bytes, so it is not plain text");
  return text;
}

export function withLineFeeds(text: string): string {
  return text.replace(/\r\n?/g, "\n");
}
