import { EngineError, type ErrorCode } from "../errors.ts";
import { formatBytes, InputFile } from "./files.ts";

/** Far more than the longest context holds. */
export const MAX_TEXT_BYTES = 16e6;

const MARKS: Readonly<Record<string, "utf-16le" | "utf-16be">> = { fffe: "utf-16le", feff: "utf-16be" };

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
    text = new TextDecoder(MARKS[bytes.toString("hex", 0, 2)] ?? "utf-8", { fatal: true }).decode(bytes);
  } catch (cause) {
    throw refuse("is neither UTF-8 nor UTF-16 text", cause);
  }
  if (text.includes("\0")) throw refuse("holds zero bytes, so it is not plain text");
  return text;
}

export function withLineFeeds(text: string): string {
  return text.replace(/\r\n?/g, "\n");
}
