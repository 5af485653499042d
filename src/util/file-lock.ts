// flock, which the kernel drops when its holder ends.

import { dlopen, type Pointer, read } from "bun:ffi";
import { closeSync, constants, existsSync, openSync } from "node:fs";
import { constants as system } from "node:os";
import { EngineError } from "./errors.ts";
import { asWriteFailure } from "./files.ts";

const [SHARED, EXCLUSIVE, NO_WAIT] = [1, 2, 4];
const POLL_MS = 200;
const [LIBC, ERRNO] =
  process.platform === "darwin" ? ["libSystem.B.dylib", "__error"] : ["libc.so.6", "__errno_location"];
const UNLOCKABLE = (["EBADF", "ENOLCK", "ENOSYS", "ENOTSUP"] as const).map((name) => system.errno[name]);

function tryLock(file: number, kind: number, path: string): boolean {
  const { symbols, close } = dlopen(LIBC, {
    flock: { args: ["int", "int"], returns: "int" },
    [ERRNO]: { args: [], returns: "ptr" },
  });
  try {
    const errno = (symbols[ERRNO] as () => Pointer)();
    if (symbols.flock(file, kind | NO_WAIT) === 0) return true;
    if (!UNLOCKABLE.includes(read.i32(errno))) return false;
    throw new EngineError("io_failure", `The file system of ${path} cannot lock it. Choose another place.`);
  } finally {
    close();
  }
}

/** NFS locks only a file that is open for writing. Another user's file can still be locked on a local disk. */
function openForLocking(path: string): number {
  try {
    return openSync(path, constants.O_RDWR | constants.O_CREAT, 0o666);
  } catch (error) {
    if (existsSync(path)) return openSync(path, "r");
    throw asWriteFailure(path, error);
  }
}

export function lockState(path: string): "missing" | "free" | "held" {
  let file: number;
  try {
    file = openSync(path, "r");
  } catch (error) {
    if (existsSync(path)) throw error;
    return "missing";
  }
  try {
    return tryLock(file, SHARED, path) ? "free" : "held";
  } finally {
    closeSync(file);
  }
}

/** Creates a file and holds its lock until the result is disposed. Undefined on a file system that has no locks. */
export function lockNewFile(path: string): Disposable | undefined {
  const file = openSync(path, "wx");
  using holding = new DisposableStack();
  holding.defer(() => closeSync(file));
  try {
    tryLock(file, EXCLUSIVE, path);
  } catch (error) {
    if (error instanceof EngineError) return undefined;
    throw error;
  }
  return holding.move();
}

/** Holds the lock until the result is disposed. Undefined if it is still another's after `seconds`. */
export async function lockFile(
  path: string,
  seconds: number,
  onWait: () => void,
): Promise<Disposable | undefined> {
  const file = openForLocking(path);
  using holding = new DisposableStack();
  holding.defer(() => closeSync(file));
  for (let waited = 0; !tryLock(file, EXCLUSIVE, path); waited += POLL_MS) {
    if (waited >= 1000 * seconds) return undefined;
    if (waited === 0) onWait();
    await Bun.sleep(POLL_MS);
  }
  return holding.move();
}
