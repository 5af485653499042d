// A worker that loads nothing and relays its client to a resident.

import { EngineError } from "../../util/errors.ts";
import { realPath } from "../../util/files.ts";
import { isBlank, readLines } from "./lines.ts";
import type { Channel } from "./serve.ts";
import { connectResident, type ResidentLink } from "./socket.ts";
import { type Greeting, MAX_LINE_BYTES, type Reply } from "./wire.ts";

export interface AttachOptions {
  readonly socket: string;
  /** What the resident must hold. */
  readonly weights: string;
  readonly speculative: boolean;
  /** Whether the hello says which resident this is. */
  readonly identify: boolean;
}

function helloOf(greeting: Greeting, { socket, weights, speculative, identify }: AttachOptions): Reply {
  const fail = (fault: string): never => {
    throw new EngineError("worker_failure", `The resident at ${socket} ${fault}`);
  };
  const { resident_weights: held, resident, capabilities, spec_modes, max_batch_size, ...hello } = greeting;
  if (!hello.ok) fail(`refused the connection. ${hello.error ?? "It gave no reason."}`);
  if (held === undefined || realPath(held) !== realPath(weights)) {
    fail(
      `holds ${held ?? "weights that it does not name"}, not ${realPath(weights)}. Start one on these weights.`,
    );
  }
  if (!speculative) return hello;
  return { ...hello, capabilities, spec_modes, max_batch_size, ...(identify && { resident }) };
}

/** Passes the input on as it is, so that the resident also judges a line that is too long to hold. */
async function* forwarded(input: AsyncIterable<Uint8Array>, link: ResidentLink): AsyncGenerator<Uint8Array> {
  for await (const chunk of input) {
    link.write(Buffer.from(chunk));
    yield chunk;
  }
  link.write("\n");
}

/** Relays until the input ends. It never falls back to loading the model. */
export async function attach(channel: Channel, options: AttachOptions): Promise<void> {
  using link = await connectResident(options.socket);
  channel.send(`${JSON.stringify(helloOf(link.greeting, options))}\n`);
  for await (const line of readLines(forwarded(channel.input, link), MAX_LINE_BYTES)) {
    if (!isBlank(line)) channel.send(`${await link.receive()}\n`);
  }
}
