// The exclusive flock that every owner of a ranked box's GPU takes.

import type { Environment } from "../util/environment.ts";
import { EngineError } from "../util/errors.ts";
import { lockFile } from "../util/file-lock.ts";
import { countSetting } from "./settings.ts";

const DEFAULT_TIMEOUT_SECONDS = 1800;

export function gpuLockPath(env: Environment): string {
  return env.RESIDENT_UP_LOCK_PATH || "/tmp/mtplx-gpu-exclusive.lock";
}

/** Waits for the lock, and holds it until the result is disposed. */
export async function takeGpuLock(env: Environment, say: (line: string) => void): Promise<Disposable> {
  const path = gpuLockPath(env);
  const seconds = countSetting(env, "MLXFAST_GPU_LOCK_TIMEOUT_S", DEFAULT_TIMEOUT_SECONDS);
  const lock = await lockFile(path, seconds, () =>
    say(`Waiting up to ${seconds} s for the GPU lock, ${path}`),
  );
  if (lock) return lock;
  const message = `Another process has held the GPU lock ${path} for ${seconds} s. End it, or raise MLXFAST_GPU_LOCK_TIMEOUT_S.`;
  throw new EngineError("bad_argument", message);
}
