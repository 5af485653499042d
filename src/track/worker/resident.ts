// Serves one loaded engine on a Unix socket, to one client after another.

import { once } from "node:events";
import { lstatSync, rmSync } from "node:fs";
import { createServer, type Socket } from "node:net";
import { uptime } from "node:os";
import { dirname, resolve } from "node:path";
import type { Engine } from "../../engine/engine.ts";
import { EngineError, messageOf } from "../../util/errors.ts";
import { isDirectory } from "../../util/files.ts";
import { type FileKind, removeFile, replaceFile } from "../../util/replace-file.ts";
import type { ConnectionOptions } from "./connection.ts";
import { serve } from "./serve.ts";
import { isListening, untilClosed } from "./socket.ts";
import { NO_ID } from "./wire.ts";

/** How long a newcomer waits for the client before it, which may be a probe that is just leaving. */
const PATIENCE_MS = 500;
const OWNER_ONLY = 0o077;

export const PID_FILE: FileKind = { name: "a process id", ours: /^\d+\n$/ };

const BUSY = {
  id: NO_ID,
  ok: false,
  error: "The resident is serving another client. Wait until that one ends.",
};

export interface ResidentOptions extends ConnectionOptions {
  readonly socket: string;
  readonly pidfile?: string;
  readonly weights: string;
}

export function removeSocket(path: string): void {
  if (lstatSync(path, { throwIfNoEntry: false })?.isSocket()) rmSync(path, { force: true });
}

/** Removes a socket that a killed resident left. Anything else at the path is refused. */
export async function vacate(path: string): Promise<void> {
  const refuse = (fault: string): never => {
    throw new EngineError("bad_argument", `${fault}, or choose another --socket.`);
  };
  if (!isDirectory(dirname(path))) refuse(`There is no folder ${dirname(path)}. Make it`);
  const status = lstatSync(path, { throwIfNoEntry: false });
  if (!status) return;
  if (!status.isSocket()) refuse(`${path} exists and is not a socket. Remove it`);
  if (await isListening(path)) refuse(`Another process is listening at ${path}. Stop it`);
  rmSync(path);
}

/** Serves until it is disposed, which also removes the socket and the pidfile. */
export async function listen(engine: Engine, options: ResidentOptions): Promise<Disposable> {
  const { socket: path, pidfile } = options;
  const identity = {
    resident: { pid: process.pid, load_epoch: Math.round(uptime() * 1e9) },
    resident_weights: resolve(options.weights),
  };
  const sockets = new Set<Socket>();
  let current: Promise<void> | undefined;

  const admit = async (socket: Socket): Promise<void> => {
    const late = Bun.sleep(PATIENCE_MS).then(() => "late");
    while (current) {
      if ((await Promise.race([current, late])) === "late")
        return void socket.end(`${JSON.stringify(BUSY)}\n`).resume();
    }
    const channel = { input: untilClosed(socket), send: (line: string) => socket.write(line) };
    current = serve(engine, channel, options, identity).finally(() => {
      current = undefined;
      socket.end();
    });
  };
  const server = createServer({ allowHalfOpen: true }, (socket) => {
    sockets.add(socket);
    socket.on("error", () => socket.destroy()).on("close", () => sockets.delete(socket));
    void admit(socket);
  });

  await vacate(path);
  const mask = process.umask(OWNER_ONLY);
  try {
    await once(server.listen({ path }), "listening");
  } catch (cause) {
    const message = `Cannot listen at ${path}: ${messageOf(cause)}. Choose another --socket.`;
    throw new EngineError("io_failure", message, { cause });
  } finally {
    process.umask(mask);
  }
  using running = new DisposableStack();
  running.defer(() => {
    server.close();
    for (const socket of sockets) socket.destroy();
    removeSocket(path);
  });
  if (pidfile) {
    replaceFile(pidfile, `${process.pid}\n`, PID_FILE);
    running.defer(() => removeFile(pidfile, PID_FILE));
  }
  return running.move();
}
