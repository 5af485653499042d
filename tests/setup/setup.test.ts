// A whole setup, and what a local run asks of it, with the tiny checkpoint as the target.

import { expect, test } from "bun:test";
import { existsSync, readdirSync, readFileSync, realpathSync, rmSync, statSync, symlinkSync } from "node:fs";
import { join } from "node:path";
import { parsePins, totalBytes } from "../../src/hub/pins.ts";
import { PUBLISHED_CAPTURES } from "../../src/track/admin/captures.ts";
import { Meter } from "../../src/util/meter.ts";
import { ROOT } from "../../tools/native/target.ts";
import { sharedPath, temporaryDirectory, tinyCheckpoint } from "../support/checkpoints.ts";
import {
  copyOfProject,
  FIXTURE,
  filesOf,
  fullSuiteTest,
  git,
  lendCpuLibrary,
  loopbackServers,
  mlxfast,
  sendFile,
  start,
  treeWith,
  writePins,
} from "./support.ts";

const serve = loopbackServers();

const TARGET = filesOf(tinyCheckpoint());
const [MTP, DFLASH] = ["mtp", "dflash"].map((name) => ({ "config.json": Buffer.from(`"${name}"`) }));
const PINS = {
  MLXFAST_REFERENCE_MANIFEST_PATH: writePins(TARGET),
  MLXFAST_MTP_HEAD_MANIFEST_PATH: writePins(MTP),
  MLXFAST_DFLASH_DRAFTER_MANIFEST_PATH: writePins(DFLASH),
};
const CAPTURES = `correctness_prompts/${FIXTURE.track_id}`;

function madeUpCapture(mode, revision = FIXTURE.target.upstream_revision) {
  const golden = {
    version: 1,
    model_type: FIXTURE.golden_model_type,
    model_provenance: { repository: FIXTURE.target.upstream_model_id, revision },
    cases: [{ name: "made-up", prompt_tokens: Array(512).fill(1), expected_tokens: Array(1024).fill(2) }],
  };
  return Buffer.from(JSON.stringify(golden).padEnd(PUBLISHED_CAPTURES[FIXTURE.track_id].bytes[mode]));
}

async function scene(capture = (mode, _ref) => madeUpCapture(mode)) {
  const models = [
    [FIXTURE.target, TARGET],
    [FIXTURE.mtp_head, MTP],
    [FIXTURE.dflash_drafter, DFLASH],
  ];
  const hub = await serve((request) => {
    const [, ref, mode] = /^\/captures\/(\w+)\/.*public-(.*)\.golden\.json$/.exec(request.path) ?? [];
    const [, files] =
      models.find(([pin]) =>
        request.path.startsWith(`/${pin.upstream_model_id}/resolve/${pin.upstream_revision}/`),
      ) ?? [];
    sendFile(request, mode ? capture(mode, ref) : files?.[request.path.split("/").at(-1)]);
  });
  const cwd = treeWith(() => {});
  const env = { ...PINS, HF_ENDPOINT: hub.url, MLXFAST_CAPTURES_BASE_URL: `${hub.url}/captures` };
  const script = (needs) =>
    `import { ensureReady } from ${JSON.stringify(join(ROOT, "src/track/admin/ready.ts"))};` +
    `await ensureReady({ env: process.env, ...${JSON.stringify(needs)} });`;
  return {
    hub,
    cwd,
    env,
    run: (args, more) => mlxfast(args, { cwd, env: { ...env, ...more } }),
    ready: (needs, more) =>
      start([process.execPath, "-e", script(needs)], { cwd, env: { ...env, ...more } }).result,
  };
}

test("setup fetches everything and transforms, once, and mends weights that were touched", async () => {
  const { hub, cwd, run } = await scene();
  expect(await run(["setup"])).toMatchObject({ status: 0 });
  expect(await run(["verify-transform"])).toMatchObject({ status: 0 });
  expect(readdirSync(join(cwd, CAPTURES))).toHaveLength(2);
  const links = readdirSync(join(cwd, "reference_weights")).map((name) =>
    realpathSync(join(cwd, "reference_weights", name)),
  );
  expect(links).toEqual(Array(3).fill(expect.stringContaining(".cache/huggingface/hub/models--")));

  const { ino } = statSync(join(cwd, "weights/model.safetensors"));
  hub.requests.length = 0;
  expect(await run(["setup"])).toMatchObject({ status: 0, stderr: "Setup is complete.\n" });
  expect(statSync(join(cwd, "weights/model.safetensors")).ino).toBe(ino);
  rmSync(join(cwd, "weights/hadamard.json"));
  expect(await run(["setup"])).toMatchObject({ status: 0 });
  expect(existsSync(join(cwd, "weights/hadamard.json"))).toBe(true);
  expect(hub.requests).toEqual([]);
});

test("a local run fetches the target, its own drafter and its own capture, and no more", async () => {
  const { hub, cwd, ready } = await scene();
  expect(await ready({ drafter: "dflash", capture: "local-iterate" })).toMatchObject({
    status: 0,
    stdout: "",
  });
  expect(readFileSync(join(cwd, FIXTURE.dflash_drafter.staging_path, "config.json"), "utf8")).toBe(
    '"dflash"',
  );
  expect(readdirSync(join(cwd, CAPTURES))).toEqual(["public-local-iterate.golden.json"]);
  expect(existsSync(join(cwd, "weights/config.json"))).toBe(true);
  expect(hub.requests.filter(({ path }) => path.includes(FIXTURE.mtp_head.upstream_model_id))).toEqual([]);
});

test("a benchmark in a bare tree fetches and transforms what it needs", async () => {
  const { hub, run } = await scene();
  const { stderr } = await run(["benchmark", "--local-iterate"]);
  // Only a judge that has opened both the weights and the capture can tell that the target is a stand-in.
  expect(stderr).toMatch(/model_provenance: .* not mlxfast\/synthetic/);
  const fetched = new Set(hub.requests.map(({ path }) => path.split("/").at(-1)));
  expect(fetched).toEqual(new Set([...Object.keys(TARGET), "public-local-iterate.golden.json"]));
});

test("a local run with its own weights and golden fetches nothing", async () => {
  const { hub, ready } = await scene();
  const own = { MLXFAST_WEIGHTS_PATH: tinyCheckpoint(), MLXFAST_CORRECTNESS_GOLDEN_PATH: "mine.json" };
  expect(await ready({ capture: "local-submit" }, own)).toEqual({ status: 0, stdout: "", stderr: "" });
  expect(hub.requests).toEqual([]);
});

test.each([
  [{}, /may be offline.*--synthetic/s],
  [{ HF_HUB_OFFLINE: "1" }, /HF_HUB_OFFLINE is set.*--synthetic/s],
])("with no hub and %j, a benchmark says so and names --synthetic", async (env, reason) => {
  const { hub, cwd, run } = await scene();
  hub.close();
  const { status, stderr } = await run(["benchmark", "--local-iterate"], env);
  expect({ status, stderr }).toMatchObject({ status: 1, stderr: expect.stringMatching(reason) });
  expect(stderr).not.toContain("Downloading");
  expect(existsSync(join(cwd, "weights"))).toBe(false);
});

test("a mirror gets its own header, and the fallback gets no secret", async () => {
  const { hub, run } = await scene();
  const mirror = await serve(({ response }) => response.writeHead(403).end());
  const fallback = await serve((request) => sendFile(request, TARGET[request.path.slice(1)]));
  const env = {
    HF_TOKEN: "hf_secret",
    MLXFAST_REFERENCE_BASE_URL: mirror.url,
    MLXFAST_REFERENCE_AUTH_HEADER: "X-Key: mirror_secret",
    MLXFAST_REFERENCE_FALLBACK_BASE_URL: `${fallback.url}/`,
  };
  expect(await run(["setup", "--only", "target"], env)).toMatchObject({ status: 0 });
  expect(mirror.requests[0]["x-key"]).toBe("mirror_secret");
  expect(JSON.stringify([mirror.requests, fallback.requests])).not.toContain("hf_secret");
  expect(JSON.stringify(fallback.requests)).not.toContain("secret");
  expect(hub.requests).toEqual([]);
});

test("captures come from the branch when the commit is gone", async () => {
  const { run } = await scene((mode, ref) => (ref === "main" ? madeUpCapture(mode) : undefined));
  expect(await run(["setup", "--only", "captures"])).toMatchObject({ status: 0 });
});

test.each([
  ["cut short", (mode) => madeUpCapture(mode).subarray(1), "has 10662 bytes, not 10663"],
  ["of another model", (mode) => madeUpCapture(mode, "0".repeat(40)), "model_provenance"],
])("a capture that is %s is not kept", async (_name, capture, reason) => {
  const { cwd, run } = await scene(capture);
  expect(await run(["setup", "--only", "captures"])).toMatchObject({
    status: 1,
    stderr: expect.stringContaining(reason),
  });
  expect([...new Bun.Glob("correctness_prompts/**").scanSync({ cwd, dot: true })]).toEqual([]);
});

test.skipIf(!sharedPath("data/captures"))("copies of the published captures are accepted", async () => {
  const { run } = await scene((mode) => readFileSync(sharedPath(`data/captures/public-${mode}.golden.json`)));
  expect(await run(["setup", "--only", "captures"])).toMatchObject({ status: 0 });
});

test.each(["setup.sh", "setup-mtp-head.sh", "setup-dflash-drafter.sh"])(
  "%s takes only a request for help",
  async (name) => {
    const run = (...args) => start([join(ROOT, name), ...args]).result;
    expect(await run("help")).toMatchObject({
      status: 0,
      stdout: expect.stringContaining(`Usage: ./${name}`),
    });
    expect(await run("--fast")).toMatchObject({ status: 2, stdout: "" });
  },
);

fullSuiteTest("the scripts set up a fresh clone and leave it clean", async () => {
  const { env, cwd } = await scene();
  const root = copyOfProject();
  lendCpuLibrary(root);
  symlinkSync(join(ROOT, "node_modules"), join(root, "../node_modules"));
  // The dependencies are found in the folder above, so nothing is installed.
  const bin = temporaryDirectory();
  await Bun.write(join(bin, "bun"), `#!/bin/sh\n[ "$1" = install ] || exec "${process.execPath}" "$@"\n`);
  await Bun.$`chmod +x ${join(bin, "bun")}`;
  const run = (script) =>
    start([join(root, script)], { cwd, env: { ...env, PATH: `${bin}:${process.env.PATH}`, NVCC: "none" } })
      .result;
  expect(await run("setup-mtp-head.sh")).toMatchObject({
    status: 0,
    stdout: expect.stringMatching(/^mtp: .*\n$/),
  });
  expect(await run("setup.sh")).toMatchObject({
    status: 0,
    stdout: expect.stringMatching(/^target: weights\nmtp: .*\ndflash: /),
  });
  expect(git(root, "status", "--porcelain")).toBe("");
});

test.each([
  ["target", 19, 8_608_721_032],
  ["mtp_head", 4, 238_942_843],
  ["dflash_drafter", 3, 3_848_824_532],
])("the pins of %s cover %d files and %d bytes", (model, count, bytes) => {
  const text = readFileSync(join(ROOT, FIXTURE[model].manifest_path), "utf8");
  const pins = parsePins(text, model);
  expect([pins.length, totalBytes(pins)]).toEqual([count, bytes]);
  expect(parsePins(`\ufeff${text.replaceAll("\n", "\r\n")}`, model)).toEqual(pins);
  expect(parsePins(text.replaceAll("\n", "\r"), model)).toEqual(pins);
});

const HASH = "a".repeat(64);

test.each([
  ["# nothing", "pins no file"],
  ["abc 1 a", "line 1: sha256"],
  [`\n${HASH} many a`, "line 2: bytes"],
  [`${HASH} 1`, "path is missing"],
  [`${HASH} 1 ../a`, "must be relative"],
  [`${HASH} 1 /a`, "must be relative"],
  [`${HASH} 1 a\n${HASH} 2 a`, "a second time"],
])("the pins %j are refused", (text, reason) => {
  expect(() => parsePins(text, "pins")).toThrow(reason);
});

test("time left comes from this run's rate, not from what was resumed", () => {
  const lines = [];
  let now = 0;
  const plan = { label: "model", done: 4e9, total: 8e9, logSeconds: 15 };
  const meter = new Meter(plan, { write: (text) => lines.push(text) }, () => now);
  for (now = 10_000; now <= 20_000; now += 10_000) meter.advance(1e8);
  expect(lines).toEqual(["model  52%  4.20 GB of 8.00 GB  10.0 MB/s  6 min left\n"]);
});

test("a download is announced with its first bytes, and connections that fail alike are reported once", () => {
  const lines = [];
  const plan = { label: "model", opening: "Downloading", done: 0, total: 9, logSeconds: 15 };
  const meter = new Meter(plan, { write: (text) => lines.push(text) }, () => 0);
  for (const line of ["No answer", "No answer"]) meter.say(line);
  for (const bytes of [0, 4, 5]) meter.advance(bytes);
  expect(lines).toEqual(["No answer\n", "Downloading\n"]);
});
