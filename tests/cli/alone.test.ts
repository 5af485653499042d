// What a release and the package promise: they work away from the checkout.

import { describe, expect, test } from "bun:test";
import { copyFileSync, readdirSync, readFileSync, readlinkSync, rmSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";
import { version } from "../../package.json";
import { sha256 } from "../../src/util/hashes.ts";
import { ROOT } from "../../tools/native/target.ts";
import { dependenciesOf, packRelease } from "../../tools/release.ts";
import { copyOfProject, fullSuiteTest, lendCpuLibrary, start } from "../setup/support.ts";
import { temporaryDirectory, tinyCheckpoint } from "../support/checkpoints.ts";
import { SYSTEM_SUITES } from "../support/system.ts";
import { MLXFAST, repliesOf, run, WORKER } from "./support.ts";

const trained = SYSTEM_SUITES ? await import("../support/trained.ts") : undefined;

function copiedAlone(executable) {
  const cwd = temporaryDirectory();
  const path = join(cwd, basename(executable));
  copyFileSync(executable, path);
  return { path, cwd, env: { PATH: temporaryDirectory() } };
}

function expectTokens(worker, options) {
  const input = JSON.stringify({ id: 1, kind: "correctness", prompt_tokens: [4, 5, 6], steps: 4 });
  expect(
    repliesOf(run([worker, "--weights", tinyCheckpoint()], { input, ...options }))[1].tokens,
  ).toHaveLength(4);
}

function expectSyntheticPass(mlxfast, options) {
  const result = run([mlxfast, "benchmark", "--synthetic"], options);
  expect(result).toMatchObject({ status: 0 });
  expect(JSON.parse(result.stdout)).toMatchObject({ passed: true, metrics: { synthetic: true } });
}

test("bench-worker serves alone, with nothing on PATH", () => {
  const { path, ...options } = copiedAlone(WORKER);
  expectTokens(path, options);
});

test("mlxfast runs the synthetic benchmark alone, with nothing on PATH", () => {
  const { path, ...options } = copiedAlone(MLXFAST);
  expectSyntheticPass(path, options);
});

test("mlxfast alone advises no build script for a device that it lacks", () => {
  const { path, ...options } = copiedAlone(MLXFAST);
  const absent = process.platform === "darwin" ? "cuda" : "metal";
  const { stderr } = run([path, "generate", "-m", tinyCheckpoint(), "--backend", absent, "Hi"], options);
  expect(stderr).toEndWith(`no ${absent} library. Install a build that has one, or use --backend cpu.\n`);
});

test("NOTICE names every package inside the executables", () => {
  const notice = readFileSync(join(ROOT, "NOTICE"), "utf8");
  expect([...dependenciesOf(ROOT)].filter((name) => !notice.includes(name))).toEqual([]);
});

fullSuiteTest("the release archive unpacks to working executables and their licences", async () => {
  const output = temporaryDirectory();
  const archive = packRelease(output);
  expect(readFileSync(`${archive}.sha256`, "utf8")).toStartWith(sha256(readFileSync(archive)));
  await Bun.$`tar -xzf ${archive} -C ${output}`;
  const folder = archive.replace(".tar.gz", "");
  expect(readdirSync(folder)).toEqual(
    expect.arrayContaining(["LICENSE", "NOTICE", "THIRD-PARTY-LICENSES", "docs"]),
  );
  expect(readlinkSync(join(folder, "mlxfast-swift"))).toBe("mlxfast");
  expectTokens(join(folder, "bench-worker"));
});

/** The dependencies come from this checkout, and the registry is an empty one on loopback. */
async function projectWith(source) {
  const cwd = temporaryDirectory();
  const overrides = {};
  for (const name of dependenciesOf(ROOT)) {
    const [folder, tarball] = [join(ROOT, "node_modules", name), join(cwd, `${basename(name)}.tgz`)];
    await Bun.$`tar -czf ${tarball} -C ${dirname(folder)} ${basename(folder)}`;
    overrides[name] = `file:${tarball}`;
  }
  writeFileSync(join(cwd, "package.json"), JSON.stringify({ name: "user", overrides }));
  using registry = Bun.serve({
    hostname: "127.0.0.1",
    port: 0,
    fetch: () => new Response("", { status: 404 }),
  });
  const added = await start([process.execPath, "add", source, `--registry=${registry.url}`], { cwd }).result;
  expect(added).toMatchObject({ status: 0 });
  return cwd;
}

const SOURCES = {
  async "`bun pm pack`"() {
    const output = temporaryDirectory();
    await Bun.$`${process.execPath} pm pack --quiet --destination ${output}`.cwd(ROOT).quiet();
    return join(output, `mlxfast-${version}.tgz`);
  },
  "a git URL": () => `git+file://${copyOfProject("mlxfast")}`,
};

const PROGRAM = `import { type Answer, loadModel } from "mlxfast";
await using model = await loadModel({ model: "smollm2:135m", backend: "cpu" });
const messages = [{ role: "user", content: "What is the capital of Italy?" }] as const;
const answer: Answer = await model.generate({ messages, sampling: { temperature: 0 } });
console.log(answer.content);
`;

describe.each(Object.entries(SOURCES))("the package from %s", (from, source) => {
  let cwd: string;
  const bin = (name) => join(cwd, "node_modules/.bin", name);

  fullSuiteTest("builds its kernels and runs each executable", async () => {
    cwd = await projectWith(await source());
    // The packed one, whose list of files could lack a source, compiles from nothing.
    if (from === "a git URL") lendCpuLibrary(join(cwd, "node_modules/mlxfast"));
    const options = { cwd, env: { NVCC: "none" } };
    writeFileSync(join(cwd, ".env"), "BENCH_WORKER_DRAFTER=absent\n");
    writeFileSync(join(cwd, "bunfig.toml"), 'preload = ["./absent.ts"]\n');
    expectSyntheticPass(bin("mlxfast"), options);
    expectTokens(bin("bench-worker"), options);
    expect(run([bin("mlxfast-swift"), "fly"], options).stderr).toStartWith("mlxfast-swift: ");
    rmSync(join(cwd, "bunfig.toml"));
  });

  trained?.onTrainedModel("with the trained model", () => {
    fullSuiteTest("pulls it and answers, also in a program that passes a strict type check", async () => {
      const env = { HF_HUB_CACHE: join(cwd, "hub"), HF_HOME: cwd, XDG_CACHE_HOME: cwd };
      const pulled = await start([bin("mlxfast"), "pull", "smollm2:135m"], {
        cwd,
        env: { ...process.env, ...env },
      }).result;
      expect(pulled).toMatchObject({ status: 0, stdout: expect.stringContaining(env.HF_HUB_CACHE) });
      const question = ["-m", "smollm2:135m", "--temp", "0", "What is the capital of France?"];
      expect(run([bin("mlxfast"), "generate", ...question], { cwd, env }).stdout).toContain("Paris");
      writeFileSync(join(cwd, "main.mts"), PROGRAM);
      const tsc = [
        join(ROOT, "node_modules/.bin/tsc"),
        "--strict",
        "--noEmit",
        "--module",
        "nodenext",
        "main.mts",
      ];
      expect(run(tsc, { cwd })).toMatchObject({ status: 0, stdout: "" });
      expect(run([process.execPath, "main.mts"], { cwd, env }).stdout).toContain("Rome");
    });
  });
});
