// The 9B track, chosen in benchmark.json, with tiny models in place of its own.

import { expect, test } from "bun:test";
import { cpSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { ROOT } from "../../tools/native/target.ts";
import { editJson, filesOf, loopbackServers, mlxfast, sendFile, writePins } from "../setup/support.ts";
import { temporaryDirectory, tinyDrafterDirectory, tinyPackDirectory } from "../support/packs.ts";
import { systemSuite } from "../support/system.ts";

const FIXTURE = "fixtures/bonsai2_9b_mlx_v1_track.json";

systemSuite("the 9B track", () => {
  const serve = loopbackServers();

  test("is set up from its own pins, and a paired run scores the mean of its pairs", async () => {
    const cwd = temporaryDirectory();
    for (const name of ["benchmark.json", FIXTURE]) cpSync(join(ROOT, name), join(cwd, name));
    const { track_id: trackId, target, mtp_head } = JSON.parse(readFileSync(join(ROOT, FIXTURE), "utf8"));
    editJson(join(cwd, "benchmark.json"), (json) => Object.assign(json, { trackId, contractPath: FIXTURE }));
    const steps = {
      seed_tokens: 8,
      correctness_steps: 4,
      benchmark_decode_steps: 12,
      local_submit_benchmark_decode_steps: 12,
    };
    editJson(join(cwd, FIXTURE), (json) => Object.assign(json, steps));
    const [pack, head] = [tinyPackDirectory(), tinyDrafterDirectory("mtp")].map(filesOf);
    cpSync(writePins(pack), join(cwd, target.manifest_path));
    cpSync(writePins(head), join(cwd, mtp_head.manifest_path));
    const hub = await serve((request) => {
      const path = request.path.replace(
        `/${target.upstream_model_id}/resolve/${target.upstream_revision}/`,
        "",
      );
      sendFile(request, path.startsWith("mtp/") ? head[path.slice(4)] : pack[path]);
    });
    const env = {
      HF_ENDPOINT: hub.url,
      TMPDIR: temporaryDirectory(),
      MLXFAST_CORRECTNESS_GOLDEN_PATH: "g.json",
    };
    const run = (...words) => mlxfast(words, { cwd, env });

    expect(await run("setup")).toMatchObject({
      status: 0,
      stderr: expect.stringContaining("Skipped dflash"),
    });
    expect(await run("verify-transform")).toMatchObject({ status: 0 });
    expect(await run("record-golden", "--tokens", "1 2 3 4 5 6 7 8", "--output", "g.json")).toMatchObject({
      status: 0,
    });
    expect(await run("benchmark", "--mtp-depth", "6")).toMatchObject({ status: 0 });
    const { score, metrics } = JSON.parse((await run("benchmark", "--paired")).stdout);
    const gain = (legs, axis) =>
      legs[`control_${axis}_seconds_per_token`] / legs[`candidate_${axis}_seconds_per_token`];
    const composites = metrics.paired_legs.map(
      (legs) => gain(legs, "prefill") ** 0.25 * gain(legs, "decode") ** 0.75,
    );
    expect(score).toBeCloseTo(composites.reduce((a, b) => a + b) / 3, 12);
  });
});
