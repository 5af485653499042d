import type { JsonObject } from "./types.ts";

export function constrainable(schema: JsonObject): string {
  return JSON.stringify(schema);
}
