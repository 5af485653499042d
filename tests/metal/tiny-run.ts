// tiny-run.ts CHECKPOINT WEIGHTS KV_BITS: prefills, decodes and verifies on Metal, and prints the tokens
// and a hash of the logits.

import { openBackend } from "../../src/backends/open.ts";
import { Engine } from "../../src/engine/engine.ts";
import { openCheckpoint } from "../../src/weights/checkpoint.ts";

const [directory, weights, kvBits] = [process.argv[2], process.argv[3], Number(process.argv[4])];
const reasons = [];
using backend = openBackend({
  backend: "metal",
  precision: "exact",
  weights,
  kvBits,
  onPassedOver: (_, reason) => reasons.push(reason),
});
using checkpoint = openCheckpoint(directory);
// The cache starts at one block, so it is copied when it grows.
const engine = new Engine(backend, checkpoint, { context: 64, maxTentative: 4, kvBits });
using sequence = engine.open();

const times = [];
const prompt = Array.from({ length: 61 }, (_, i) => (37 * i) % 1000);
const rows = [engine.prefill(sequence, prompt, { logits: true })];
for (const drafts of [[], [], [1, 2, 3, 4], []]) {
  const entry = { sequence, tokens: [rows.at(-1).token, ...drafts], tentative: drafts.length };
  const onProfile = rows.length === 2 ? (profile) => times.push(...profile) : undefined;
  rows.push(engine.decode([entry], { logits: true, onProfile })[0][0]);
  if (drafts.length > 0) sequence.truncate(sequence.length - drafts.length);
}

const hasher = new Bun.CryptoHasher("sha256");
for (const { logits } of rows) hasher.update(logits);
const result = {
  tokens: rows.map(({ token }) => token),
  logits: hasher.digest("hex"),
  profiled: times.length,
};
console.log(JSON.stringify({ device: backend.device, reasons, ...result }));
