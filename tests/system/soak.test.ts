// The compiled server on the tiny pack, under a long and unruly load, and short of device memory.

import { beforeAll, expect, test } from "bun:test";
import { rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { encode } from "fast-png";
import { libraryFileName } from "../../src/backends/libraries.ts";
import { Random } from "../../src/synthetic/random.ts";
import { RELEASE_DIRECTORY } from "../../tools/build.ts";
import { MLXFAST, run } from "../cli/support.ts";
import { clientsFor, WAYS } from "../server/clients.ts";
import { until } from "../server/harness.ts";
import { temporaryDirectory, tinyDrafterDirectory } from "../support/packs.ts";
import { launch } from "../support/programs.ts";
import { systemSuite } from "../support/system.ts";
import { tinyVisionPackDirectory } from "../support/vision.ts";

const CLIENTS = 16;
const CONTEXT = 256;
const SYSTEMS = ["Answer in as few words as you can.", "You are a patient teacher of history."];
const SCHEMA = { enum: ["yes", "no", "perhaps", 17] };

async function serve(options, env = {}) {
  const model = ["--model", tinyVisionPackDirectory(), "--backend=cpu", `--context=${CONTEXT}`];
  const server = await launch([MLXFAST, "serve", "--port=0", ...model, ...options], {
    HF_HUB_OFFLINE: "1",
    ...env,
  });
  const metrics = async () => {
    const text = await (await fetch(`${server.url}/metrics`)).text();
    return Object.fromEntries(
      [...text.matchAll(/^mlxfast_(\w+) (\S+)$/gm)].map(([, name, value]) => [name, +value]),
    );
  };
  const idle = async () => {
    await until(async () => (await metrics()).replies_running + (await metrics()).replies_queued === 0);
    const resident = 1024 * Number(run(["ps", "-o", "rss=", "-p", `${server.child.pid}`]).stdout);
    return { ...(await metrics()), resident };
  };
  return { ...server, clients: clientsFor(server.url), idle };
}

function picture(seed) {
  const random = new Random(seed);
  const data = Uint8Array.from({ length: 3 * 16 * 16 }, () => random.below(256));
  return encode({ width: 16, height: 16, channels: 3, data }).toBase64();
}

/** Each differs from the others in its text and its length, so that no reply passes for another's. */
function questionOf(i) {
  const system = i % 3 === 0 ? [{ role: "system", content: SYSTEMS[i % 2] }] : [];
  return {
    messages: [...system, { role: "user", content: `${i * 7919} ${"?".repeat(i % 13)}` }],
    image: i % 16 === 1 ? picture(i) : undefined,
    schema: i % 16 === 2 ? SCHEMA : undefined,
    maxTokens: 4 + (i % 9),
    effort: "none",
    extra: i % 4 === 3 ? { temperature: 1, seed: i } : { temperature: 0 },
  };
}

async function ask(way, clients, { image, ...question }) {
  const url = `data:image/png;base64,${image}`;
  const part = {
    chat: { type: "image_url", image_url: { url } },
    responses: { type: "input_image", image_url: url },
    messages: { type: "image", source: { type: "base64", media_type: "image/png", data: image } },
  }[way.api];
  const messages = image
    ? [{ role: "user", content: [part] }, ...question.messages.slice(-1)]
    : question.messages;
  const { text, reason, usage } = await way.ask(clients, { ...question, messages });
  return { text, reason, prompt: usage.prompt, generated: usage.generated };
}

/**
 * Questions with their answers from a server that runs one at a time and has no drafter. A follow-up may find the
 * first reply in the cache or read it as a prompt, and those may round differently, so it has an answer for each.
 */
async function knownAnswers() {
  await using cold = await serve(["--slots=1", "--drafter=none", "--cache=0"]);
  await using warm = await serve(["--slots=1", "--drafter=none"]);
  const known = [];
  for (let i = 0; i < 48; i++) {
    const question = questionOf(i);
    const answer = await ask(WAYS[0], cold.clients, question);
    const turns = [
      { role: "assistant", content: answer.text },
      { role: "user", content: `And ${i}?` },
    ];
    known.push({ question, answers: [answer] });
    if (i % 4 > 0) continue;
    await ask(WAYS[0], warm.clients, question);
    const next = { ...question, messages: [...question.messages, ...turns] };
    const answers = [await ask(WAYS[0], cold.clients, next), await ask(WAYS[0], warm.clients, next)];
    known.at(-1).followUp = { question: next, answers };
  }
  return known;
}

/** Clients that hang up when `signal` says. */
function leaving({ openai, anthropic }, signal) {
  const options = { fetch: (url, init) => fetch(url, { ...init, signal }) };
  return { openai: openai.withOptions(options), anthropic: anthropic.withOptions(options) };
}

async function soak(server, known, requests, seed) {
  const counts = { sent: 0, compared: 0, left: 0, refused: 0 };
  async function client(random) {
    let next = null;
    while (counts.sent < requests) {
      counts.sent++;
      const way = WAYS[random.below(WAYS.length)];
      const { question, answers, followUp } = next ?? known[random.below(known.length)];
      const fate = random.uniform();
      next = followUp;
      if (fate < 0.05) {
        const messages = [{ role: "user", content: "7".repeat(CONTEXT + random.below(20_000)) }];
        const error = await ask(way, server.clients, { ...question, messages }).catch((thrown) => thrown);
        expect(error.message).toMatch(/^400 .*(maximum context length|prompt is too long)/);
        counts.refused++;
      } else if (fate < 0.2) {
        // At any moment from the upload to the last token.
        const signal = AbortSignal.timeout(Math.round(2000 ** random.uniform()));
        const reply = await ask(way, leaving(server.clients, signal), question).catch((thrown) => thrown);
        if (!signal.aborted) expect(answers, way.name).toContainEqual(reply);
        counts[signal.aborted ? "left" : "compared"]++;
      } else {
        expect(answers, way.name).toContainEqual(await ask(way, server.clients, question));
        counts.compared++;
      }
    }
  }
  await Promise.all(Array.from({ length: CLIENTS }, (_, i) => client(new Random(seed, `client ${i}`))));
  expect(Math.min(counts.left, counts.refused)).toBeGreaterThan(0);
  return { ...counts, ...(await server.idle()) };
}

systemSuite("the server under load", () => {
  let known = [];
  beforeAll(async () => {
    known = await knownAnswers();
    const answers = new Set(known.map(({ answers }) => JSON.stringify(answers)));
    expect(answers.size).toBe(known.length);
  });

  test("2,000 requests from 16 clients get their own answers, and leave nothing behind", async () => {
    await using server = await serve([
      "--slots=12",
      "--cache=150MB",
      "--drafter",
      tinyDrafterDirectory("dflash"),
    ]);
    const rounds = [];
    for (let seed = 1; seed <= 5; seed++) rounds.push(await soak(server, known, 400, seed));
    console.table(rounds, [
      "compared",
      "left",
      "refused",
      "prefix_cache_entries",
      "kv_tokens",
      "device_bytes",
      "resident",
    ]);
    // Working memory is taken when a shape of pass first comes up, and the heap settles, in the first two rounds.
    const [settled, last] = [rounds[1], rounds.at(-1)];
    expect(server.log()).not.toMatch(/^\S+ 5\d\d/m);
    for (const total of ["cached_tokens_total", "accepted_draft_tokens_total"])
      expect(last[total]).toBeGreaterThan(0);
    // There are more questions than entries, so the cache has been evicting.
    expect(last.prefix_cache_entries).toBeWithin(1, known.length);
    for (const round of rounds)
      expect(round.kv_tokens).toBeLessThanOrEqual(round.prefix_cache_entries * CONTEXT);
    expect(last.device_bytes).toBeLessThan(1.05 * settled.device_bytes);
    // The heap rises and falls by some 50 MB between collections.
    const resident = rounds.map((round) => round.resident);
    expect(Math.min(...resident.slice(-2))).toBeLessThan(1.1 * Math.max(...resident.slice(0, 2)));
    server.child.kill("SIGTERM");
    expect(await server.child.exited).toBe(0);
  });

  test("with no cache to hold it, all KV is free afterwards", async () => {
    await using server = await serve(["--slots=4", "--cache=0", "--drafter", tinyDrafterDirectory("mtp")]);
    expect(await soak(server, known, 150, 6)).toMatchObject({ kv_tokens: 0, prefix_cache_entries: 0 });
  });

  test("running out of device memory fails the request that needs more, and no other", async () => {
    const folder = temporaryDirectory();
    const [real, front] = [RELEASE_DIRECTORY, folder].map((place) => join(place, libraryFileName("cpu")));
    const full = join(folder, "full");
    const defines = [`-DLIBRARY=${JSON.stringify(real)}`, `-DSWITCH=${JSON.stringify(full)}`];
    const source = join(import.meta.dir, "../support/scarce-memory.c");
    const built = run([
      "cc",
      "-shared",
      "-fPIC",
      ...defines,
      source,
      "-Wl,--no-as-needed",
      real,
      "-o",
      front,
    ]);
    expect(built).toMatchObject({ status: 0 });
    await using server = await serve(["--slots=4", "--cache=0"], { BENCH_WORKER_LIBRARY_DIR: folder });
    const [seeing, texts] = [known[1], known.slice(3, 9)];
    const reply = ({ question }, i = 0) => ask(WAYS[i], server.clients, question).catch((thrown) => thrown);

    await Promise.all(texts.map(reply));
    writeFileSync(full, "");
    const [failed, ...others] = await Promise.all([reply(seeing), ...texts.map(reply)]);
    expect(failed.message).toMatch(/^500 The system refused \d+ bytes of memory/);
    expect(others).toEqual(texts.map(({ answers }) => answers[0]));
    expect(await server.idle()).toMatchObject({ kv_tokens: 0 });

    rmSync(full);
    expect(await reply(seeing)).toEqual(seeing.answers[0]);
  });
});
