import { expect, test } from "bun:test";
import { existsSync, readdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { sha256 } from "../../src/util/hashes.ts";
import { temporaryDirectory } from "../support/checkpoints.ts";
import { filesOf, fullSuiteTest, loopbackServers, mlxfast, sendFile, treeWith } from "./support.ts";

const serve = loopbackServers();

const OBJECTS = Object.fromEntries(
  ["pool-1", "pool-2", "mtp1", "open"].map((name) => [`${name}.json`, Buffer.from(`"${name}"`)]),
);
const pin = (name) => ({
  r2_path: `goldens/${name}`,
  sha256: sha256(OBJECTS[name]),
  bytes: OBJECTS[name].length,
});
const KEYS = { R2_ACCESS_KEY_ID: "organizer", R2_SECRET_ACCESS_KEY: "a-test-secret" };
const { "open.json": _, ...HIDDEN } = OBJECTS;

const one = ({ r2_path, sha256, bytes }) => [
  "--r2-path",
  r2_path,
  "--sha256",
  sha256,
  "--bytes",
  `${bytes}`,
  "--out",
  "out/one.json",
];

function tree(endpoint) {
  const cwd = treeWith((fixture) => {
    fixture.timed_prompt_pool = [pin("pool-1.json"), pin("pool-2.json")];
    fixture.live_golden_speculative = { mtp1: { a: pin("mtp1.json"), b: pin("pool-1.json") } };
    fixture.hidden_correctness_golden = pin("pool-2.json");
  });
  const run = (args, env) =>
    mlxfast(["fetch-goldens", ...args], { cwd, env: { R2_BUCKET_ENDPOINT: endpoint, ...env } });
  return { out: join(cwd, "out"), run };
}

async function scene() {
  const server = await serve((request) =>
    sendFile(request, OBJECTS[/^\/secret-bucket\/goldens\/([^?]*)/.exec(request.path)?.[1]]),
  );
  return { server, ...tree(`${server.url}/secret-bucket/`) };
}

test("an open object needs no keys", async () => {
  const { out, run } = await scene();
  expect(await run(one(pin("open.json")))).toMatchObject({ status: 0 });
  expect(readFileSync(join(out, "one.json"))).toEqual(OBJECTS["open.json"]);
});

test.each([
  ["a hidden key", one({ ...pin("open.json"), r2_path: "goldens/mtp1.json" }), KEYS, 1, "hidden goldens"],
  ["a hidden hash", one({ ...pin("pool-1.json"), r2_path: "renamed.json" }), KEYS, 1, "hidden goldens"],
  [
    "--allow-hidden with no keys",
    [...one(pin("pool-1.json")), "--allow-hidden"],
    {},
    1,
    "needs R2_ACCESS_KEY_ID",
  ],
  ["--all with no keys", ["--all", "--out", "out"], {}, 1, "needs R2_ACCESS_KEY_ID"],
  ["no endpoint", one(pin("open.json")), { R2_BUCKET_ENDPOINT: "" }, 1, "is not set"],
  ["a broken endpoint", one(pin("open.json")), { R2_BUCKET_ENDPOINT: "secret-bucket" }, 1, "malformed"],
  ["a wrong size", one({ ...pin("open.json"), bytes: 7 }), {}, 1, "has 6 bytes, but its pin says 7"],
  ["a wrong hash", one({ ...pin("open.json"), sha256: "0".repeat(64) }), {}, 1, "has the sha256"],
  [
    "an absent object",
    one({ ...pin("open.json"), r2_path: "absent.json" }),
    KEYS,
    1,
    "absent.json answered HTTP 404",
  ],
  ["a key that climbs", one({ ...pin("open.json"), r2_path: "a/../b" }), {}, 2, "--r2-path is"],
  ["no pin", ["--r2-path", "a", "--out", "out/a"], {}, 2, "required argument: --sha256"],
  ["--all with a key", ["--all", "--out", "out", "--r2-path", "a"], KEYS, 2, "not an option"],
])("%s is refused, without giving the bucket away", async (_name, args, env, status, reason) => {
  const { out, run } = await scene();
  const result = await run(args, env);
  expect(result).toMatchObject({ status, stderr: expect.stringContaining(reason) });
  expect(result.stderr).not.toMatch(/secret|127\.0\.0\.1/);
  expect(existsSync(out)).toBe(false);
});

test("--all stages each file once, and later fetches only what is missing", async () => {
  const { server, out, run } = await scene();
  expect(await run(["--all", "--out", "out"], KEYS)).toMatchObject({ status: 0 });
  await Bun.file(join(out, "pool-2.json")).delete();
  await run(["--all", "--out", "out"], KEYS);
  expect(filesOf(out)).toEqual(HIDDEN);
  expect(server.requests).toHaveLength(4);
});

test("an organizer's own downloader is used, and its output verified", async () => {
  const { server, out, run } = await scene();
  const program = join(temporaryDirectory(), "download");
  writeFileSync(program, `#!/bin/sh\nprintf '"pool-1"' >"$2"\n`, { mode: 0o755 });
  const result = await run(["--all", "--out", "out"], { ...KEYS, MLXFAST_QWEN38_R2_DOWNLOADER: program });
  expect(result).toMatchObject({ status: 1, stderr: expect.stringContaining("pool-2.json has the sha256") });
  expect(readdirSync(out)).toEqual(["pool-1.json"]);
  expect(server.requests).toEqual([]);
});

const PARTS = ["s3", "master", "volume", "filer"];

function freePorts(count) {
  const listeners = Array.from({ length: count }, () =>
    Bun.listen({ hostname: "127.0.0.1", port: 0, socket: { data() {} } }),
  );
  const ports = listeners.map(({ port }) => port);
  for (const listener of listeners) listener.stop(true);
  return ports;
}

fullSuiteTest("SeaweedFS accepts the signature, and refuses a wrong secret and none", async () => {
  const data = temporaryDirectory();
  const credentials = { accessKey: KEYS.R2_ACCESS_KEY_ID, secretKey: KEYS.R2_SECRET_ACCESS_KEY };
  const identities = [{ name: "organizer", credentials: [credentials], actions: ["Admin", "Read", "Write"] }];
  writeFileSync(join(data, "s3.json"), JSON.stringify({ identities }));
  const ports = freePorts(8);
  const portFlags = PARTS.flatMap((part, i) => [
    `-${part}.port=${ports[2 * i]}`,
    `-${part}.port.grpc=${ports[2 * i + 1]}`,
  ]);
  const flags = [
    "-ip=127.0.0.1",
    "-ip.bind=127.0.0.1",
    `-dir=${data}`,
    "-master.volumeSizeLimitMB=8",
    "-volume.max=30",
    "-master.telemetry=false",
    "-s3.port.iceberg=0",
    "-filer.localSocket=filer.sock",
    "-s3.localSocket=s3.sock",
  ];
  const weed = Bun.spawn(["weed", "server", ...flags, ...portFlags, "-s3", `-s3.config=${data}/s3.json`], {
    cwd: data,
    env: { PATH: process.env.PATH, HOME: data },
    stdio: ["ignore", "ignore", Bun.file(join(data, "log"))],
  });
  try {
    const endpoint = `http://127.0.0.1:${ports[0]}`;
    const client = new Bun.S3Client({
      endpoint,
      bucket: "track",
      accessKeyId: credentials.accessKey,
      secretAccessKey: credentials.secretKey,
    });
    for (const [name, content] of Object.entries(OBJECTS)) {
      for (let tries = 0; !(await client.write(`prefix/goldens/${name}`, content).catch(() => 0)); tries++) {
        if (weed.exitCode !== null || tries > 200) throw new Error(readFileSync(join(data, "log"), "utf8"));
        await Bun.sleep(500);
      }
    }
    const { out, run } = tree(`${endpoint}/track/prefix`);
    const denied = (remedy) => ({
      status: 1,
      stderr: expect.stringContaining(`HTTP 403. ${remedy} R2_ACCESS_KEY_ID`),
    });
    expect(await run(["--all", "--out", "out"], { ...KEYS, R2_SECRET_ACCESS_KEY: "wrong" })).toMatchObject(
      denied("Check"),
    );
    expect(await run(one(pin("open.json")))).toMatchObject(denied("Set"));
    expect(await run(["--all", "--out", "out"], KEYS)).toMatchObject({ status: 0 });
    expect(filesOf(out)).toEqual(HIDDEN);
  } finally {
    weed.kill("SIGKILL");
    await weed.exited;
    for (const [i, part] of PARTS.entries())
      rmSync(`/tmp/seaweedfs-${part}-grpc-${ports[2 * i + 1]}.sock`, { force: true });
  }
});
