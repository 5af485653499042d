import { expect, test } from "bun:test";
import { existsSync, mkdirSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import * as fc from "fast-check";
import { parseHubName } from "../../src/hub/hub-model.ts";
import { locateTarget } from "../../src/llm/locate.ts";
import { setUp } from "../../src/track/admin/ready.ts";
import { snapshotOf } from "../../src/weights/hub-cache.ts";
import { TARGET_REPOSITORY } from "../../src/weights/reference.ts";
import { loopbackServers, writePins } from "../setup/support.ts";
import { temporaryDirectory, tinyPackDirectory } from "../support/packs.ts";
import { COMMIT, contextFor, hubWith } from "./support.ts";

const serve = loopbackServers();
const config = readFileSync(join(tinyPackDirectory(), "config.json"));
const bytes = (text) => Buffer.from(text);
const PACK = {
  "config.json": config,
  "model.safetensors": bytes("weights"),
  "mtp/head.safetensors": bytes("head"),
};
const ggufs = (...names) => Object.fromEntries(names.map((name) => [`${name}.gguf`, bytes(name)]));
const HUB = {
  "a/pack": { ...PACK, "runtime/code.py": bytes("unused"), "README.md": bytes("unused") },
  "a/other": { "config.json": bytes('{"model_type":"llama"}'), "model.safetensors": bytes("large") },
  "a/gguf": ggufs("m-PQ2_0", "m-PTQ1_0", "m-PTQ1_0-mtp", "m-Q2_0", "m-mmproj-BF16", "m-mmproj-F16"),
  "a/heads": ggufs("m-PQ2_0", "m-PQ2_0-mtp"),
  "a/two": ggufs("x", "y"),
  [TARGET_REPOSITORY]: PACK,
};

test("a hub name is downloaded once, without the files that are never read, and then needs no network", async () => {
  const hub = await serve(hubWith(HUB));
  const context = contextFor(hub.url);
  const found = await locateTarget("a/pack", context);
  expect(found).toEqual({ path: snapshotOf(context.env, "a/pack", COMMIT), name: "pack" });
  for (const [name, content] of Object.entries(PACK))
    expect(readFileSync(join(found.path, name))).toEqual(content);
  expect(hub.requests.filter(({ path }) => /README|code\.py/.test(path))).toEqual([]);
  expect(readFileSync(join(found.path, "../../refs/main"), "utf8")).toBe(COMMIT);

  hub.requests.length = 0;
  expect(await locateTarget("a/pack", context)).toEqual(found);
  expect(await locateTarget(`a/pack@${COMMIT}`, context)).toEqual(found);
  expect(await locateTarget(join(found.path, "../.."), context)).toEqual(found);
  expect(hub.requests).toEqual([]);

  writeFileSync(join(found.path, "model.safetensors"), "damaged");
  await locateTarget("a/pack", context);
  expect(readFileSync(join(found.path, "model.safetensors"), "utf8")).toBe("weights");
});

test.each([true, false])("another program's download is used as it lies, with a hub: %p", async (online) => {
  const hub = await serve(hubWith(HUB));
  const context = contextFor(online ? hub.url : undefined);
  const snapshot = snapshotOf(context.env, "a/pack", COMMIT);
  for (const [name, content] of Object.entries({ ...PACK, "../../refs/main": COMMIT })) {
    mkdirSync(dirname(join(snapshot, name)), { recursive: true });
    writeFileSync(join(snapshot, name), content);
  }
  expect((await locateTarget("a/pack", context)).path).toBe(snapshot);
  expect(hub.requests.filter(({ path }) => path.endsWith(".safetensors"))).toEqual([]);
  expect(context.said.join().includes("could not be verified")).toBe(!online);
});

test("a model of another kind is refused before its weights are fetched, every time", async () => {
  const hub = await serve(hubWith(HUB));
  const context = contextFor(hub.url);
  for (const _ of [1, 2]) await expect(locateTarget("a/other", context)).rejects.toThrow("llama");
  expect(hub.requests.filter(({ path }) => path.endsWith(".safetensors"))).toEqual([]);
});

test.each([
  ["a/gguf", "m-PQ2_0.gguf"],
  ["a/gguf:ptq1_0", "m-PTQ1_0.gguf"],
  ["a/gguf:Q2_0", "m-Q2_0.gguf"],
  ["a/gguf@main:m-PTQ1_0-mtp.gguf", "m-PTQ1_0-mtp.gguf"],
])("%s is %s and one vision tower", async (name, file) => {
  const { path } = await locateTarget(name, contextFor((await serve(hubWith(HUB))).url));
  expect(basename(path)).toBe(file);
  const fetched = readdirSync(dirname(path)).filter((entry) => !entry.startsWith("."));
  expect(fetched.sort()).toEqual([file, "m-mmproj-F16.gguf"]);
});

test("a GGUF with a head is preferred to one without", async () => {
  expect((await locateTarget("a/heads", contextFor((await serve(hubWith(HUB))).url))).name).toBe(
    "m-PQ2_0-mtp",
  );
});

test.each([
  ["a/two", "several GGUF files. Choose one of a/two:x.gguf, a/two:y.gguf."],
  ["a/gguf:Q4_K", 'no GGUF file that matches "Q4_K"'],
  ["a/pack:Q4_K", "has no GGUF file"],
  ["a/absent", "If a folder was meant"],
  ["./absent/model", "There is no"],
  ["models/absent.gguf", "There is no"],
  ["a/pack@../main", "There is no"],
])("%s is refused", async (name, reason) => {
  await expect(locateTarget(name, contextFor((await serve(hubWith(HUB))).url))).rejects.toThrow(reason);
});

test("the default is the pinned pack, which leaves nothing in the working directory", async () => {
  const link = join(temporaryDirectory(), "link");
  const pinned = { MLXFAST_REFERENCE_MANIFEST_PATH: writePins(PACK), MLXFAST_REFERENCE_COMPAT_LINK: link };
  const hub = await serve(hubWith(HUB));
  const context = contextFor(hub.url, pinned);
  const found = await locateTarget(undefined, context);
  expect(readFileSync(join(found.path, "model.safetensors"), "utf8")).toBe("weights");
  expect(existsSync(link)).toBe(false);
  hub.requests.length = 0;
  expect(await locateTarget(TARGET_REPOSITORY, context)).toEqual(found);
  expect(hub.requests).toEqual([]);
});

test("when the pinned pack cannot be fetched, the other ways to a model are named", async () => {
  const context = contextFor((await serve(hubWith({}))).url);
  await expect(locateTarget(undefined, context)).rejects.toThrow(/--model\. `mlxfast synth`/);
});

test("what setup left is used: its download, or else its transform", async () => {
  const names = readdirSync(tinyPackDirectory());
  const files = Object.fromEntries(
    names.map((name) => [name, readFileSync(join(tinyPackDirectory(), name))]),
  );
  const hub = await serve(hubWith({ [TARGET_REPOSITORY]: files }));
  const link = join(temporaryDirectory(), "link");
  const context = contextFor(hub.url, {
    MLXFAST_REFERENCE_MANIFEST_PATH: writePins(files),
    MLXFAST_REFERENCE_COMPAT_LINK: link,
  });
  const weights = (await setUp({ models: ["target"], captures: [] }, context)).get("target");
  hub.requests.length = 0;
  expect((await locateTarget(undefined, context)).path).toContain("/snapshots/");
  rmSync(join(context.env.HF_HOME, "hub"), { recursive: true });
  expect((await locateTarget(undefined, context)).path).toBe(weights);
  expect(hub.requests).toEqual([]);
});

test("a hub name's parts join to the name, and stay inside the cache", () => {
  const texts = fc.array(fc.constantFrom("a/b", "a", "/", "@", ":", ".", "..", "-", " ", "\n"), {
    maxLength: 8,
  });
  let parsed = 0;
  const holds = (pieces) => {
    const text = `a/b${pieces.join("")}`;
    const { repository, revision, file } = parseHubName(text) ?? {};
    if (!repository) return;
    parsed++;
    expect(repository + (revision ? `@${revision}` : "") + (file ? `:${file}` : "")).toBe(text);
    expect(join("/cache/refs", revision ?? "main")).toStartWith("/cache/refs/");
  };
  fc.assert(fc.property(texts, holds), { seed: 1, numRuns: 2000 });
  expect(parsed).toBeWithin(100, 1900);
});
