// The exclusive flock that every owner of a ranked box's GPU takes. The kernel drops it when its holder ends.

import { dlopen } from "bun:ffi";
import { closeSync, constants, existsSync, openSync } from "node:fs";
import { asWriteFailure } from "../checkpoint/output-folder.ts";
import type { Environment } from "../checkpoint/reference.ts";
import { EngineError } from "../errors.ts";
import { countSetting } from "./settings.ts";

const [SHARED, EXCLUSIVE, NO_WAIT] = [1, 2, 4];
const POLL_MS = 250;
const DEFAULT_TIMEOUT_SECONDS = 1800;

function tryLock(file: number, kind: number): boolean {
  const { symbols, close } = dlopen(process.platform === "darwin" ? "libSystem.B.dylib" : "libc.so.6", {
    flock: { args: ["int", "int"], returns: "int" },
  });
  try {
    return symbols.flock(file, kind | NO_WAIT) === 0;
  } finally {
    close();
  }
}

export function gpuLockPath(env: Environment): string {
  return env.RESIDENT_UP_LOCK_PATH || "/tmp/mtplx-gpu-exclusive.lock";
}

export function gpuLockState(path: string): "missing" | "free" | "held" {
  if (!existsSync(path)) return "missing";
  const file = openSync(path, "r");
  try {
    return tryLock(file, SHARED) ? "free" : "held";
  } finally {
    closeSync(file);
  }
}

/** Waits for the lock, and holds it until the result is disposed. */
export async function takeGpuLock(env: Environment, say: (line: string) => void): Promise<Disposable> {
  const path = gpuLockPath(env);
  const seconds = countSetting(env, "MLXFAST_GPU_LOCK_TIMEOUT_S", DEFAULT_TIMEOUT_SECONDS);
  let file: number;
  try {
    // Another user's file in /tmp can be locked, but not always opened with O_CREAT.
    file = openSync(path, constants.O_RDONLY | (existsSync(path) ? 0 : constants.O_CREAT), 0o666);
  } catch (error) {
    throw asWriteFailure(path, error);
  }
  using holding = new DisposableStack();
  holding.defer(() => closeSync(file));
  for (let waited = 0; !tryLock(file, EXCLUSIVE); waited += POLL_MS) {
    if (waited === 0) say(`Waiting up to ${seconds} s for the GPU lock, ${path}`);
    if (waited >= 1000 * seconds) {
      const message = `Another process has held the GPU lock ${path} for ${seconds} s. End it, or raise MLXFAST_GPU_LOCK_TIMEOUT_S.`;
      throw new EngineError("bad_argument", message);
    }
    await Bun.sleep(POLL_MS);
  }
  return holding.move();
}
