// Temporary folders. Each has a new name, and is locked for as long as its process lives.

import { lstatSync, mkdirSync, mkdtempSync, readdirSync, renameSync, rmSync, statfsSync } from "node:fs";
import { join } from "node:path";
import { EngineError } from "./errors.ts";
import { lockNewFile, lockState } from "./file-lock.ts";
import { formatBytes, systemCode } from "./files.ts";

const LOCK = ".lock";

export interface ScratchFolder extends Disposable {
  readonly path: string;
}

/** A hidden folder in `parent` with room for `bytes`. Disposal removes it, or after a kill -9 the next call does. */
export function scratchFolder(parent: string, bytes = 0): ScratchFolder {
  mkdirSync(parent, { recursive: true });
  removeAbandoned(parent);
  const { bavail, bsize } = statfsSync(parent);
  if (bavail * bsize < bytes) {
    throw new EngineError(
      "io_failure",
      `${parent} has ${formatBytes(bavail * bsize)} free, but ${formatBytes(bytes)} are needed. ` +
        "Free some space or choose another disk.",
    );
  }
  const path = mkdtempSync(join(parent, `.mlxfast-partial-${process.pid}-`));
  using setUp = new DisposableStack();
  setUp.defer(() => rmSync(path, { recursive: true, force: true }));
  // The lock gets its name only once it is held, so that no other run can find it free.
  const lock = setUp.use(lockNewFile(join(path, `${LOCK}.new`)));
  if (lock) renameSync(join(path, `${LOCK}.new`), join(path, LOCK));
  const owned = setUp.move();
  return { path, [Symbol.dispose]: () => owned.dispose() };
}

function removeAbandoned(parent: string): void {
  for (const name of readdirSync(parent)) {
    const pid = /^\.mlxfast-partial-(\d+)-\w{6}$/.exec(name)?.[1];
    const path = join(parent, name);
    if (!pid || lstatSync(path, { throwIfNoEntry: false })?.uid !== process.getuid?.()) continue;
    // A process id cannot show that the owner lives, since in a container every run has the same one.
    const lock = lockState(join(path, LOCK));
    if (lock === "free" || (lock === "missing" && !isRunning(Number(pid)))) {
      rmSync(path, { recursive: true, force: true });
    }
  }
}

function isRunning(pid: number): boolean {
  try {
    return process.kill(pid, 0);
  } catch (error) {
    return systemCode(error) !== "ESRCH";
  }
}
