import { getBOMEncoding } from "@exodus/bytes/encoding-lite.js";
import { EngineError, type ErrorCode } from "./errors.ts";
import { formatBytes, InputFile } from "./files.ts";

/** Far more than the longest context holds. */
export const MAX_TEXT_BYTES = 16e6;

export function readText(path: string, errorCode: ErrorCode = "bad_argument"): string {
  using file = new InputFile(path, errorCode);
  if (file.size <= MAX_TEXT_BYTES) return decodeText(file.read(0, file.size), path, errorCode);
  throw new EngineError(
    errorCode,
    `${path} is over the limit of ${formatBytes(MAX_TEXT_BYTES)} for a text file. Check that it is the right file.`,
  );
}

/** UTF-8, or UTF-16 with its byte-order mark. `source` names the bytes in an error. */
export function decodeText(bytes: Uint8Array, source: string, errorCode: ErrorCode = "bad_argument"): string {
  const refuse = (fault: string, cause?: unknown): EngineError =>
    new EngineError(errorCode, `${source} ${fault}. Save it as UTF-8.`, { cause });
  let text: string;
  try {
    text = new TextDecoder(getBOMEncoding(bytes) ?? "utf-8", { fatal: true }).decode(bytes);
  } catch (cause) {
    throw refuse("is neither UTF-8 nor UTF-16 text", cause);
  }
  if (text.includes("\0"))
    throw refuse("holds zero bytes: it is not text, or is UTF-16 with no byte-order mark");
  return text;
}

export function withLineFeeds(text: string): string {
  return text.replace(/\r\n?/g, "\n");
}
