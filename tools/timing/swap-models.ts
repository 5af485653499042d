// Loads and unloads a model many times through the server, and prints what the process holds each time. Linux only.

import { readdirSync } from "node:fs";
import { ofetch } from "ofetch";
import { openModels } from "../../src/llm/offers.ts";
import type { ModelOptions } from "../../src/llm/options.ts";
import { startServer } from "../../src/server/server.ts";
import { toolArguments } from "../native/arguments.ts";

const { model, cycles, backend } = await toolArguments("Loads and unloads a model many times.", {
  model: { type: "positional", required: true, description: "Whatever --model takes" },
  cycles: { type: "positional", default: "50", description: "How many times" },
  backend: { type: "positional", default: "cpu", description: "The device" },
});
const options = { model, backend: backend as ModelOptions["backend"], log() {} };
await using pool = await openModels(options, { offered: [] });
const server = startServer(pool, { port: 0 });
const post = (body: object): Promise<unknown> =>
  ofetch(`${server.url}/api/generate`, { method: "POST", body: { stream: false, ...body } });
const megabytes = (): number => Math.round(process.memoryUsage.rss() / 1e6);

console.log("cycle\tloaded MB\tunloaded MB\tcollected MB\tthreads\tfiles");
for (let cycle = 1; cycle <= Number(cycles); cycle++) {
  await post({ prompt: "Hi", raw: true, options: { num_predict: 2 } });
  const loaded = megabytes();
  await post({ keep_alive: 0 });
  const unloaded = megabytes();
  Bun.gc(true);
  const [threads, files] = ["task", "fd"].map((name) => readdirSync(`/proc/self/${name}`).length);
  console.log([cycle, loaded, unloaded, megabytes(), threads, files].join("\t"));
}
await server.drain();
