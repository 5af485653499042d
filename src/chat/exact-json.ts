// JSON whose numbers keep their spelling. A double holds neither 1234567890123456789 nor the last zero of 1.10.

/** `JSON.stringify` writes it as its text. */
export interface RawNumber {
  readonly rawJSON: string;
}

export function isRawNumber(value: unknown): value is RawNumber {
  return JSON.isRawJSON(value);
}
