// The track's variables. One that is set but empty counts as unset.

import type { Environment, Variable } from "../util/environment.ts";
import { EngineError } from "../util/errors.ts";

export function countSetting(env: Environment, name: Variable, fallback: number, least = 1): number {
  const text = env[name]?.trim() || `${fallback}`;
  if (/^\d{1,9}$/.test(text) && Number(text) >= least) return Number(text);
  throw new EngineError("bad_argument", `${name} is "${text}". Give a whole number of at least ${least}.`);
}

/** `meaning` completes "Set it to". */
export function requiredSetting(env: Environment, name: Variable, meaning: string): string {
  const value = env[name];
  if (value) return value;
  throw new EngineError("bad_argument", `${name} is not set. Set it to ${meaning}.`);
}
