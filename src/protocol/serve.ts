import type { Engine } from "../engine/engine.ts";
import { Connection, type ConnectionOptions } from "./connection.ts";
import { readLines } from "./lines.ts";
import { MAX_LINE_BYTES } from "./wire.ts";

/** A way to one client. `send` must not hold a line back. */
export interface Channel {
  readonly input: AsyncIterable<Uint8Array>;
  send(line: string): void;
}

/** Says hello, then answers each line until the input ends. */
export async function serve(engine: Engine, channel: Channel, options: ConnectionOptions): Promise<void> {
  using connection = new Connection(engine, options);
  channel.send(`${JSON.stringify(connection.hello())}\n`);
  for await (const line of readLines(channel.input, MAX_LINE_BYTES)) {
    if (typeof line === "string" && line.trim() === "") continue;
    channel.send(`${JSON.stringify(connection.reply(line))}\n`);
  }
}
