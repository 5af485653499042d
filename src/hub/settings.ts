// Setup's variables. One that is set but empty counts as unset.

import { z } from "zod";
import type { Environment, Variable } from "../util/environment.ts";
import { EngineError } from "../util/errors.ts";

export interface DownloadSettings {
  /** The most connections open at once. */
  readonly jobs: number;
  readonly progressSeconds: number;
  /** A connection is replaced when it averages under `minBytesPerSecond` for this long. */
  readonly stallSeconds: number;
  readonly minBytesPerSecond: number;
  /** The first pause before a retry. Each later one is twice as long. */
  readonly retrySeconds: number;
  readonly offline: boolean;
}

const Flag = z.stringbool({ error: "Give 1 or 0" });
const NOT_AN_AMOUNT = { error: "Give a number, 0 or more" };
const Amount = z.coerce.number(NOT_AN_AMOUNT).nonnegative(NOT_AN_AMOUNT);
const Seconds = Amount.positive("Give a number above 0").max(86400, "Give at most 86400");
const Jobs = Amount.refine((jobs) => Number.isInteger(jobs) && jobs >= 1 && jobs <= 64, "Give 1 to 64");
const Address = z.url({ protocol: /^https?$/, error: "Give an address that starts with https://" });

function read<T>(env: Environment, name: Variable, schema: z.ZodType<T>, fallback: T): T {
  const text = env[name]?.trim();
  if (!text) return fallback;
  const result = schema.safeParse(text);
  if (result.success) return result.data;
  throw new EngineError("bad_argument", `${name} is "${text}". ${result.error.issues[0].message}.`);
}

export function flag(env: Environment, name: Variable, fallback = false): boolean {
  return read(env, name, Flag, fallback);
}

export function amount(env: Environment, name: Variable, fallback: number): number {
  return read(env, name, Amount, fallback);
}

/** An HTTP address with no final slash. */
export function address(env: Environment, name: Variable, fallback = ""): string {
  return read(env, name, Address, fallback).replace(/\/+$/, "");
}

export function downloadSettings(env: Environment): DownloadSettings {
  const prefix = "MLXFAST_REFERENCE_DOWNLOAD";
  return {
    jobs: read(env, `${prefix}_JOBS`, Jobs, 4),
    progressSeconds: amount(env, `${prefix}_PROGRESS_SECONDS`, 15),
    stallSeconds: read(env, `${prefix}_STALL_SECONDS`, Seconds, 120),
    minBytesPerSecond: amount(env, `${prefix}_MIN_BYTES_PER_SECOND`, 2 ** 20),
    retrySeconds: amount(env, `${prefix}_RETRY_SECONDS`, 0.5),
    offline: flag(env, "HF_HUB_OFFLINE", flag(env, "TRANSFORMERS_OFFLINE")),
  };
}
