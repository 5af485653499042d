import { afterEach, test } from "bun:test";
import { cpSync, mkdirSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { createServer } from "node:http";
import { dirname, join, relative } from "node:path";
import { BUILD_DIRECTORY, libraryFileName } from "../../src/backends/libraries.ts";
import { formatPins } from "../../src/hub/pins.ts";
import { sha256 } from "../../src/util/hashes.ts";
import { ROOT } from "../../tools/native/target.ts";
import { MLXFAST } from "../cli/support.ts";
import { temporaryDirectory } from "../support/checkpoints.ts";
import { SYSTEM_SUITES } from "../support/system.ts";

/** A test that is slow, or needs root or another program. */
export const fullSuiteTest = (name, body) =>
  test.skipIf(!SYSTEM_SUITES)(`${name} (MLXFAST_SYSTEM_SUITES=1)`, body, 600_000);

/** Returns `serve(handler)`, which starts a loopback server that records its requests and ends with the test. */
export function loopbackServers() {
  const servers = [];
  afterEach(() => {
    for (const server of servers.splice(0)) server.close().closeAllConnections();
  });
  return async (handler) => {
    const requests = [];
    const server = createServer((request, response) => {
      const path = decodeURIComponent(request.url);
      requests.push({ path, at: Date.now(), ...request.headers });
      handler({ path, headers: request.headers, response });
    });
    servers.push(server);
    await new Promise((listening) => server.listen(0, "127.0.0.1", listening));
    return { url: `http://127.0.0.1:${server.address().port}`, requests, close: () => server.close() };
  };
}

/** Answers as a file server does. With `cutAfter` it sends only that much, and leaves the reply open. */
export function sendFile({ headers, response }, content, { ranges = true, cutAfter, sent } = {}) {
  if (content === undefined) return response.writeHead(404).end();
  const range = ranges && /^bytes=(\d+)-(\d+)$/.exec(headers.range ?? "");
  const body = range ? content.subarray(+range[1], +range[2] + 1) : content;
  response.writeHead(range ? 206 : 200, {
    "content-length": body.length,
    ...(range && { "content-range": `bytes ${range[1]}-${+range[1] + body.length - 1}/${content.length}` }),
  });
  if (cutAfter === undefined) response.end(body);
  else response.write(body.subarray(0, cutAfter), sent);
}

export function pinsOf(files) {
  return Object.entries(files).map(([path, content]) => ({
    path,
    bytes: content.length,
    sha256: sha256(content),
  }));
}

export function writePins(files) {
  const path = join(temporaryDirectory(), "pins.sha256");
  writeFileSync(path, formatPins("test/model", "test", pinsOf(files)));
  return path;
}

export function filesOf(directory) {
  return Object.fromEntries(
    readdirSync(directory).map((name) => [name, readFileSync(join(directory, name))]),
  );
}

/** Starts a program with none of the caller's settings. It does not block, so this process can serve it. */
export function start(command, { cwd = temporaryDirectory(), env = {} } = {}) {
  const child = Bun.spawn(command, {
    cwd,
    env: {
      PATH: process.env.PATH,
      HOME: cwd,
      BENCH_WORKER_BACKEND: "cpu",
      MLXFAST_REFERENCE_DOWNLOAD_RETRY_SECONDS: "0.001",
      ...env,
    },
    stdio: ["ignore", "pipe", "pipe"],
  });
  const log = { stderr: "" };
  const logged = (async () => {
    for await (const chunk of child.stderr) log.stderr += Buffer.from(chunk);
  })();
  const result = Promise.all([child.exited, child.stdout.text(), logged]).then(([status, stdout]) => ({
    status,
    stdout,
    ...log,
  }));
  return { child, log, result };
}

export const mlxfast = (args, options) => start([MLXFAST, ...args], options).result;

export async function until(condition) {
  while (!condition()) await Bun.sleep(10);
}

export function editJson(path, change) {
  const value = JSON.parse(readFileSync(path, "utf8"));
  change(value);
  writeFileSync(path, JSON.stringify(value, null, 2));
}

export function git(root, ...args) {
  const identity = [
    "-c",
    "user.name=test",
    "-c",
    "user.email=test@example.invalid",
    "-c",
    "commit.gpgsign=false",
  ];
  const { success, stdout, stderr } = Bun.spawnSync(["git", "-C", root, ...identity, ...args]);
  if (!success) throw new Error(`${stderr}`);
  return `${stdout}`.trim();
}

/** Spares a copy of the project half a minute of compiling. Its build takes the library only if their sources agree. */
export function lendCpuLibrary(root) {
  for (const name of [libraryFileName("cpu"), `${libraryFileName("cpu")}.stamp`])
    cpSync(join(BUILD_DIRECTORY, name), join(root, relative(ROOT, BUILD_DIRECTORY), name));
}

/** A new repository with one commit, of the project's files other than its tests. */
export function copyOfProject(name = "my copy") {
  const root = join(temporaryDirectory(), name);
  const present = git(ROOT, "ls-files", "--cached", "--others", "--exclude-standard").split("\n");
  const deleted = git(ROOT, "ls-files", "--deleted").split("\n");
  for (const path of present.filter((path) => !path.startsWith("tests/") && !deleted.includes(path))) {
    mkdirSync(dirname(join(root, path)), { recursive: true });
    cpSync(join(ROOT, path), join(root, path));
  }
  git(root, "init", "-q", "-b", "main");
  git(root, "add", ".");
  git(root, "commit", "-q", "-m", "Start");
  return root;
}

const manifest = JSON.parse(readFileSync(join(ROOT, "benchmark.json"), "utf8"));
export const FIXTURE_PATH = manifest.contractPath;
export const FIXTURE = JSON.parse(readFileSync(join(ROOT, FIXTURE_PATH), "utf8"));

/** A folder with benchmark.json and a changed fixture. */
export function treeWith(change) {
  const root = temporaryDirectory();
  for (const path of ["benchmark.json", FIXTURE_PATH]) cpSync(join(ROOT, path), join(root, path));
  editJson(join(root, FIXTURE_PATH), change);
  return root;
}
