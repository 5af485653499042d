import { mkdirSync } from "node:fs";
import { dirname } from "node:path";
import type { Environment } from "../util/environment.ts";
import { EngineError } from "../util/errors.ts";
import { lockFile } from "../util/file-lock.ts";
import { asWriteFailure } from "../util/files.ts";
import type { Say } from "./http.ts";
import { amount } from "./settings.ts";

const TIMEOUT_VARIABLE = "MLXFAST_REFERENCE_CACHE_MUTATION_LOCK_TIMEOUT_SECONDS";

/** Waits until no other setup is working on `subject`. */
export async function lockSetup(
  path: string,
  subject: string,
  env: Environment,
  say: Say,
): Promise<Disposable> {
  const seconds = amount(env, TIMEOUT_VARIABLE, 1800);
  try {
    mkdirSync(dirname(path), { recursive: true });
  } catch (error) {
    throw asWriteFailure(path, error);
  }
  const lock = await lockFile(path, seconds, () =>
    say(`Waiting for another setup, which is writing ${subject}`),
  );
  if (lock) return lock;
  throw new EngineError(
    "io_failure",
    `Another setup is still writing ${subject} after ${seconds} s. Let it finish, or raise ${TIMEOUT_VARIABLE}.`,
  );
}
