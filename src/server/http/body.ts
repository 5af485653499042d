import { messageOf } from "../../util/errors.ts";
import { quote } from "../../util/json-file.ts";
import { Failure } from "./failure.ts";
import type { Limits } from "./limits.ts";

/** The bytes of a body, or undefined as soon as there are more than `most`. */
export async function readAtMost(message: Request | Response, most: number): Promise<Uint8Array | undefined> {
  if (Number(message.headers.get("content-length")) > most) return undefined;
  const chunks: Uint8Array[] = [];
  let size = 0;
  for await (const chunk of message.body ?? []) {
    size += chunk.length;
    if (size > most) return undefined;
    chunks.push(chunk);
  }
  return Buffer.concat(chunks);
}

export async function readJson(request: Request, limits: Limits): Promise<unknown> {
  const bytes = await readAtMost(request, limits.bodyBytes);
  if (!bytes) throw new Failure(413, `The body is over the limit of ${limits.bodyBytes} bytes. Send less.`);
  const encoding = request.headers.get("content-encoding") ?? "identity";
  if (encoding !== "identity")
    throw new Failure(400, `The body is compressed with ${quote(encoding)}. Send it uncompressed.`);
  let text: string;
  try {
    text = new TextDecoder("utf-8", { fatal: true }).decode(bytes);
  } catch {
    throw new Failure(400, "The body is not UTF-8 text. Save it as UTF-8, not UTF-16 or a code page.");
  }
  return parseBounded(text, limits);
}

/** JSON.parse, for text that is first seen to be within the limits. */
export function parseBounded(text: string, limits: Limits): unknown {
  let depth = 0;
  let values = 0;
  for (let at = 0; at < text.length; at++) {
    const character = text[at];
    if (character === '"') at = endOfString(text, at);
    else if (character === "]" || character === "}") depth--;
    else if (character === "[" || character === "{") {
      values++;
      if (++depth > limits.nesting)
        throw new Failure(400, `The body nests deeper than the limit of ${limits.nesting}. Flatten it.`);
    } else if (character === ",") values++;
    if (values > limits.values)
      throw new Failure(413, `The body has more than the limit of ${limits.values} values. Send less.`);
  }
  try {
    return JSON.parse(text);
  } catch (error) {
    throw new Failure(400, `The body is not valid JSON (${messageOf(error)}). Send one object, in UTF-8.`);
  }
}

function endOfString(text: string, start: number): number {
  for (let at = text.indexOf('"', start + 1); at >= 0; at = text.indexOf('"', at + 1)) {
    let slashes = 0;
    while (text[at - 1 - slashes] === "\\") slashes++;
    if (slashes % 2 === 0) return at;
  }
  return text.length;
}
