import { Database, SQLiteError } from "bun:sqlite";
import { mkdirSync } from "node:fs";
import { dirname } from "node:path";
import type { Environment } from "../checkpoint/reference.ts";
import { EngineError, messageOf } from "../errors.ts";
import type { Say } from "./http.ts";
import { amount } from "./settings.ts";

const TIMEOUT_VARIABLE = "MLXFAST_REFERENCE_CACHE_MUTATION_LOCK_TIMEOUT_SECONDS";
const POLL_MS = 200;

/** An open SQLite transaction is a kernel file lock on every platform, so it ends with its process. */
function tryLock(path: string): Disposable | undefined {
  let database: Database | undefined;
  try {
    mkdirSync(dirname(path), { recursive: true });
    const held = new Database(path);
    database = held;
    held.run("PRAGMA journal_mode = MEMORY");
    held.run("BEGIN EXCLUSIVE");
    return { [Symbol.dispose]: () => held.close() };
  } catch (cause) {
    database?.close();
    if (cause instanceof SQLiteError && cause.code === "SQLITE_BUSY") return undefined;
    const message = `Cannot lock ${path}: ${messageOf(cause)}. Choose a place that is writable and has room.`;
    throw new EngineError("io_failure", message, { cause });
  }
}

/** Waits until no other setup is working on `subject`. */
export async function lockSetup(
  path: string,
  subject: string,
  env: Environment,
  say: Say,
): Promise<Disposable> {
  const seconds = amount(env, TIMEOUT_VARIABLE, 1800);
  const deadline = performance.now() + 1000 * seconds;
  for (let polls = 0; ; polls++) {
    const lock = tryLock(path);
    if (lock) return lock;
    if (performance.now() >= deadline) {
      throw new EngineError(
        "io_failure",
        `Another setup is still writing ${subject} after ${seconds} s. Let it finish, or raise ${TIMEOUT_VARIABLE}.`,
      );
    }
    if (polls === 0) say(`Waiting for another setup, which is writing ${subject}`);
    await Bun.sleep(POLL_MS);
  }
}
