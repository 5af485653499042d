// JSON whose numbers keep their spelling. A double holds neither 1234567890123456789 nor the last zero of 1.10.

import type { JsonObject } from "./types.ts";

/** `JSON.stringify` writes it as its text. */
export interface RawNumber {
  readonly rawJSON: string;
}

export function isRawNumber(value: unknown): value is RawNumber {
  return JSON.isRawJSON(value);
}

/** Whether a double would change the digits of a number that is written so. */
export function isLargeInteger(source: string): boolean {
  return /^-?\d{16,}$/.test(source) && !Number.isSafeInteger(Number(source));
}

/** Numbers for which `keeps` holds come back raw. By default those are all that a double would spell otherwise. */
export function parseExact(
  text: string,
  keeps = (source: string) => String(Number(source)) !== source,
): unknown {
  return JSON.parse(text, (_key, value, { source = "" }: { source?: string } = {}) =>
    typeof value === "number" && keeps(source) ? JSON.rawJSON(source) : value,
  );
}

/** As `JSON.parse`, but large integers come back raw in the members for which `exact` holds. */
export function parseExactIn(text: string, exact: (holder: JsonObject, key: string) => boolean): unknown {
  if (!/[:,[]\s*-?\d{16}/.test(text)) return JSON.parse(text);
  const rounded = (value: unknown): unknown => {
    if (isRawNumber(value)) return Number(value.rawJSON);
    if (typeof value !== "object" || value === null) return value;
    const holder = value as Record<string, unknown>;
    for (const key of Object.keys(holder)) if (!exact(holder, key)) holder[key] = rounded(holder[key]);
    return holder;
  };
  return rounded(parseExact(text, isLargeInteger));
}
