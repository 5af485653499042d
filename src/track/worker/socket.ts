// The client's end of a resident's Unix socket.

import { once } from "node:events";
import { Socket } from "node:net";
import { EngineError, messageOf } from "../../util/errors.ts";
import { systemCode } from "../../util/files.ts";
import { readLines } from "./lines.ts";
import { Greeting, MAX_LINE_BYTES } from "./wire.ts";

/** The size of `sun_path`, less its terminator. */
const MAX_PATH_BYTES = process.platform === "darwin" ? 103 : 107;

export interface ResidentLink extends Disposable {
  readonly greeting: Greeting;
  write(bytes: Uint8Array | string): void;
  /** The next line. Throws if the resident has closed the connection. */
  receive(): Promise<string>;
}

export function checkSocketPath(path: string): void {
  const bytes = Buffer.byteLength(path);
  if (bytes > MAX_PATH_BYTES) {
    const message = `The socket path ${path} has ${bytes} bytes, over this system's limit of ${MAX_PATH_BYTES}. Choose a shorter one.`;
    throw new EngineError("bad_argument", message);
  }
}

/** What a peer sent before it went away, however it went. */
export async function* untilClosed(socket: Socket): AsyncGenerator<Uint8Array> {
  try {
    yield* socket.iterator({ destroyOnReturn: false });
  } catch (error) {
    if (!socket.destroyed) throw error;
  }
}

async function dial(path: string): Promise<Socket> {
  const socket = new Socket().on("error", () => socket.destroy());
  await once(socket.connect({ path }), "connect");
  return socket;
}

export async function isListening(path: string): Promise<boolean> {
  const socket = await dial(path).catch(() => undefined);
  socket?.destroy();
  return socket !== undefined;
}

/** Connects, and reads the first line. */
export async function connectResident(path: string): Promise<ResidentLink> {
  const fail = (fault: string): never => {
    throw new EngineError("worker_failure", `The resident at ${path} ${fault}.`);
  };
  const socket = await dial(path).catch((error) =>
    fail(`does not answer (${systemCode(error) ?? messageOf(error)}). Start one with tools/resident-up.sh`),
  );
  using onFailure = new DisposableStack();
  onFailure.defer(() => socket.destroy());
  const lines = readLines(untilClosed(socket), MAX_LINE_BYTES);
  const receive = async (): Promise<string> => {
    const { value } = await lines.next();
    return typeof value === "string" ? value : fail("closed the connection without a reply. See its log");
  };
  const first = await receive();
  let greeting: Greeting;
  try {
    greeting = Greeting.parse(JSON.parse(first));
  } catch {
    return fail("did not begin with a hello. Check that the socket is a resident's");
  }
  onFailure.move();
  return {
    greeting,
    receive,
    write: (bytes) => socket.write(bytes),
    [Symbol.dispose]: () => socket.destroy(),
  };
}
