// Runs the shell entry points on a PATH that holds only basic tools and stand-ins for the downloaders.

import { expect, test } from "bun:test";
import {
  cpSync,
  existsSync,
  mkdirSync,
  readdirSync,
  readFileSync,
  symlinkSync,
  writeFileSync,
} from "node:fs";
import { join } from "node:path";
import { packageManager } from "../../package.json";
import { ROOT } from "../../tools/native/target.ts";
import { temporaryDirectory } from "../support/checkpoints.ts";

const VERSION = packageManager.split("@")[1];
const BASICS = ["bash", "cat", "chmod", "cp", "dirname", "ln", "mkdir", "mktemp", "mv", "rm", "sed", "uname"];

const fakeBun = (version) => `if [ "$1" = --version ]; then echo ${version}; else echo "bun $*" >>"$LOG"; fi`;

const STAND_INS = {
  cc: "",
  npm: 'echo "npm $*" >>"$LOG"; d="$3/node_modules/@oven/bun-any/bin"; mkdir -p "$d"; cp "$PAYLOAD" "$d/bun"',
  curl: 'for url; do :; done; echo "curl $url" >>"$LOG"',
  unzip: 'mkdir "$4/bun-any"; cp "$PAYLOAD" "$4/bun-any/bun"',
};

/** `tools` are names from STAND_INS, and `scripts` are others by name. */
function machine(tools, scripts = {}, downloaded = VERSION) {
  const home = temporaryDirectory();
  const [root, bin, LOG, PAYLOAD] = ["my clone", "bin", "log", "payload"].map((name) => join(home, name));
  for (const name of ["package.json", "benchmark.sh", "tools/test.sh", "tools/bootstrap.sh"]) {
    cpSync(join(ROOT, name), join(root, name));
  }
  mkdirSync(bin);
  for (const name of BASICS.filter((name) => !(name in scripts)))
    symlinkSync(Bun.which(name), join(bin, name));
  const install = (path, script) => writeFileSync(path, `#!/bin/sh\n${script}\n`, { mode: 0o755 });
  for (const name of tools) install(join(bin, name), STAND_INS[name]);
  for (const [name, script] of Object.entries(scripts)) install(join(bin, name), script);
  install(PAYLOAD, fakeBun(downloaded));

  const run = (script, ...args) => {
    writeFileSync(LOG, "");
    const result = Bun.spawnSync([join(root, script), ...args], {
      cwd: home,
      env: { PATH: bin, LOG, PAYLOAD },
    });
    const calls = readFileSync(LOG, "utf8").split("\n").slice(0, -1);
    return { status: result.exitCode, stdout: `${result.stdout}`, stderr: `${result.stderr}`, calls };
  };
  return { root, run };
}

const AFTER_BUN = [
  "bun install --frozen-lockfile",
  "bun tools/build.ts",
  "bun test --parallel=2 --no-isolate",
];

test("a Bun of the pinned version on PATH is used as it is", () => {
  const { root, run } = machine(["cc"], { bun: fakeBun(VERSION) });
  expect(run("tools/test.sh", "-t", "x").calls).toEqual([AFTER_BUN[0], "bun test -t x"]);
  expect(existsSync(join(root, ".build"))).toBe(false);
});

test("another version is passed over for one from npm, which is fetched once", () => {
  const { root, run } = machine(["cc", "npm", "curl"], { bun: "echo 1.0.0" });
  const first = run("tools/test.sh");
  expect(first).toMatchObject({ status: 0, stdout: "" });
  expect(first.calls).toEqual([expect.stringMatching(`^npm install .* bun@${VERSION}$`), ...AFTER_BUN]);
  expect(readdirSync(join(root, ".build/bun")).sort()).toEqual(["bun", "bunx"]);
  expect(run("tools/test.sh").calls).toEqual(AFTER_BUN);
});

test.each([
  ["Darwin", "arm64", "darwin-aarch64"],
  ["Linux", "x86_64", "linux-x64"],
])("without npm, curl fetches the release for %s %s", (system, processor, platform) => {
  const uname = `if [ "$1" = -s ]; then echo ${system}; else echo ${processor}; fi`;
  const { run } = machine(["cc", "curl", "unzip"], { uname });
  const url = `https://github.com/oven-sh/bun/releases/download/bun-v${VERSION}/bun-${platform}.zip`;
  expect(run("tools/test.sh").calls).toEqual([`curl ${url}`, ...AFTER_BUN]);
});

test.each([
  ["no compiler or downloader", () => machine([]), /C compiler.*npm or curl/s],
  ["no way to unpack", () => machine(["cc", "curl"]), /unzip/],
  ["a failing npm", () => machine(["cc"], { npm: "exit 1" }), /npm could not install/],
  ["a failing curl", () => machine(["cc", "unzip"], { curl: "exit 22" }), /curl could not download/],
  ["the wrong download", () => machine(["cc", "npm"], {}, "0.1.0"), /does not run/],
])("benchmark.sh names %s and leaves no Bun behind", (_name, make, reason) => {
  const { root, run } = make();
  expect(run("benchmark.sh", "--synthetic")).toMatchObject({
    status: 1,
    stderr: expect.stringMatching(reason),
  });
  expect([...new Bun.Glob(".build/**/*").scanSync({ cwd: root, dot: true })]).toEqual([]);
});

test("--local-cool-gate-only exits 0 before anything is needed", () => {
  expect(machine([]).run("benchmark.sh", "--local-cool-gate-only")).toMatchObject({ status: 0, calls: [] });
});
