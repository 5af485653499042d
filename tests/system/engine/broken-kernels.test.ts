// What a competitor runs must not pass on a broken kernel, nor on a build that is older than its sources.

import { beforeAll, expect, test } from "bun:test";
import { appendFileSync, copyFileSync, mkdirSync, symlinkSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import { TABLE_VARIANTS } from "../../../src/backends/cpu/tables.ts";
import { libraryFileName } from "../../../src/backends/libraries.ts";
import { NativeDevice } from "../../../src/backends/library.ts";
import { cpuTarget } from "../../../tools/native/cpu.ts";
import { ensureBuilt, ROOT } from "../../../tools/native/target.ts";
import { MLXFAST, run } from "../../cli/support.ts";
import { copyOfProject, editJson } from "../../setup/support.ts";
import { systemSuite } from "../../support/system.ts";
import { makeTree } from "../../track/trees.ts";

const LIBRARY = join(ROOT, ".build/idle-kernel", libraryFileName("cpu"));
const FAMILIES = [
  ...[
    "repack",
    "embed",
    "rotate",
    "matmul_decode",
    "matmul_prefill",
    "half_matmul",
    "norm_project",
    "delta_net",
  ],
  ...[
    "attention_prepare",
    "attention_attend",
    "attention_merge",
    "dense_stream",
    "dense_panel",
    "block_conv",
  ],
  ...["chain", "accept_drafts", "sample", "copy_rows", "top_k", "layer_norm", "linear", "patch_attend"],
];
const FAILURE = {
  status: 1,
  stdout: "",
  stderr: expect.stringMatching(/kernels differ from the plain reference/),
};

/** The CPU library, with tests/support/kernels/idle-kernel.c in front of each variant's table. */
function withIdleKernel(target) {
  const [compiles, link] = [target.commands.slice(0, -1), target.commands.at(-1)];
  const source = join(ROOT, "cpu/variant.c");
  const commands = compiles.flatMap((command) => {
    const table = command.find((word) => word.startsWith("-DKERNEL_TABLE="));
    const sound = `sound_${table.split("=")[1]}`;
    const front = command.map((word) =>
      word === source ? join(ROOT, "tests/support/kernels/idle-kernel.c") : word,
    );
    return [
      [...command.map((word) => (word === table ? `-DKERNEL_TABLE=${sound}` : word)), "-O1"],
      [...front.slice(0, -1), `${sound}.o`, `-DSOUND_TABLE=${sound}`],
    ];
  });
  const fronts = commands.filter((_, i) => i % 2 === 1).map((command) => command.at(-2));
  return {
    ...target,
    sources: [...target.sources, "tests/support/kernels"],
    commands: [...commands, [...link, ...fronts]],
  };
}

systemSuite("a competitor's checks", () => {
  const broken = (kernel) => ({
    BENCH_WORKER_LIBRARY_DIR: dirname(LIBRARY),
    BENCH_WORKER_IDLE_KERNEL: kernel,
  });
  let tree: ReturnType<typeof makeTree>;
  beforeAll(async () => {
    await ensureBuilt(withIdleKernel(cpuTarget()), LIBRARY);
    tree = makeTree();
  });

  test("a synthetic run passes with no kernel idle", () => {
    expect(tree.benchmark(["--synthetic"], broken("none"))).toMatchObject({ status: 0 });
  });

  test.each(FAMILIES)("a synthetic run fails when %s does nothing", (kernel) => {
    expect(tree.benchmark(["--synthetic"], broken(kernel))).toEqual(FAILURE);
  });

  test("so does a run on the trained model, which has no delta net", () => {
    expect(tree.benchmark(["--trained"], broken("delta_net"))).toEqual(FAILURE);
  });

  test("a synthetic run fails when matmul_tables does nothing, on a processor that uses it", () => {
    using device = new NativeDevice(LIBRARY, 1, "");
    // Tables that do nothing are always the faster.
    const { kernels, amx } = device.facts();
    const used = TABLE_VARIANTS.includes(kernels) && !amx;
    expect(tree.benchmark(["--synthetic"], broken("matmul_tables"))).toMatchObject(
      used ? FAILURE : { status: 0 },
    );
  });

  test("the pre-submit command checks the kernels and the byte budget", () => {
    const cwd = copyOfProject();
    mkdirSync(join(cwd, ".build"));
    symlinkSync(dirname(MLXFAST), join(cwd, ".build/release"));
    const preSubmit = (env) =>
      run(["./tools/bonsai2-27b-measure-and-score.sh", "--preflight-only"], { cwd, env });
    expect(preSubmit()).toMatchObject({ status: 0 });
    expect(preSubmit(broken("delta_net"))).toEqual(FAILURE);
    editJson(
      join(cwd, "benchmark.json"),
      (manifest) => (manifest.editableSurfaceByteBudget.maxTotalBytes = 1000),
    );
    expect(preSubmit()).toMatchObject({
      status: 1,
      stderr: expect.stringContaining("over the limit of 1000"),
    });
  });

  test("a checkout's executable checks and times nothing once a source is newer", async () => {
    const cwd = copyOfProject();
    const [program, stamp] = ["mlxfast", ".stamp"].map((name) => join(cwd, ".build/release", name));
    mkdirSync(dirname(program), { recursive: true });
    copyFileSync(MLXFAST, program);
    writeFileSync(stamp, "");
    const doctor = ["doctor", "--backend", "tpu"];
    expect(run([program, ...doctor]).stderr).toContain('--backend is "tpu"');
    await Bun.sleep(20);
    appendFileSync(join(cwd, "cpu/rotate.c"), "\n");
    for (const words of [
      doctor,
      ["benchmark", "--synthetic"],
      ["bench"],
      ["measure-and-score", "--preflight-only"],
    ]) {
      expect(run([program, ...words], { cwd })).toMatchObject({
        status: 1,
        stderr: expect.stringContaining("cpu/rotate.c has changed since"),
      });
    }
  });
});
