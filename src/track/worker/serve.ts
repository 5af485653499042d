import type { Engine } from "../../engine/engine.ts";
import { Connection, type ConnectionOptions } from "./connection.ts";
import { isBlank, readLines } from "./lines.ts";
import { type Greeting, MAX_LINE_BYTES } from "./wire.ts";

/** A way to one client. `send` must not hold a line back. */
export interface Channel {
  readonly input: AsyncIterable<Uint8Array>;
  send(line: string): void;
}

/** Says hello, with a resident's `identity` if there is one, then answers each line until the input ends. */
export async function serve(
  engine: Engine,
  channel: Channel,
  options: ConnectionOptions,
  identity?: Pick<Greeting, "resident" | "resident_weights">,
): Promise<void> {
  using connection = new Connection(engine, options);
  channel.send(`${JSON.stringify({ ...connection.hello(), ...identity })}\n`);
  for await (const line of readLines(channel.input, MAX_LINE_BYTES)) {
    if (!isBlank(line)) channel.send(`${JSON.stringify(connection.reply(line))}\n`);
  }
}
