// benchmark.json's lint and byte budget, and new-track.

import { expect, test } from "bun:test";
import { appendFileSync, chmodSync, existsSync, readFileSync, symlinkSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { parsePins } from "../../src/hub/pins.ts";
import { measureSurface } from "../../src/track/admin/byte-budget.ts";
import { manifestFaults, readManifest } from "../../src/track/admin/manifest.ts";
import { readTrack } from "../../src/track/track.ts";
import { ROOT } from "../../tools/native/target.ts";
import {
  copyOfProject,
  editJson,
  FIXTURE,
  git,
  loopbackServers,
  mlxfast,
  pinsOf,
  sendFile,
} from "./support.ts";

const serve = loopbackServers();

test("this tree meets its own manifest", async () => {
  expect(await mlxfast(["lint-manifest"], { cwd: ROOT })).toMatchObject({ status: 0, stderr: "" });
});

test.each([
  [(m) => (m.leaderboard.namespace = "other"), 'leaderboard.namespace is "other", but track_id'],
  [(m) => (m.scoring.decodeSpeedupFloor = 0.5), "decode_speedup_floor"],
  [(m) => m.editablePaths.push("absent"), "absent does not exist"],
  [(m) => m.editablePaths.push("src/track/judge/judge.ts"), "overlaps src/track"],
  [(m) => m.editablePaths.push("cpu/embed.c"), "cpu and cpu/embed.c overlap"],
  [(m) => m.optionalEditablePaths.push("docs"), "docs is not in editablePaths"],
  [(m) => (m.setupCommand[2] = "./LICENSE"), "./LICENSE, which is missing or not executable"],
])("an inconsistent manifest is named (%#)", (change, reason) => {
  const manifest = readManifest(ROOT);
  change(manifest);
  expect(manifestFaults(ROOT, manifest)).toEqual([expect.stringContaining(reason)]);
});

test("the byte budget holds to the byte, and a submission stays in its paths", async () => {
  const root = copyOfProject();
  const manifest = readManifest(root);
  const { maxGrowthBytes, maxFileBytes } = manifest.editableSurfaceByteBudget;
  const faults = () => measureSurface(root, manifest, "HEAD").faults;
  const added = join(root, "cpu/table.h");
  writeFileSync(added, Buffer.alloc(maxGrowthBytes));
  expect(faults()).toEqual([]);
  appendFileSync(added, "x");
  expect(faults()).toEqual([expect.stringContaining(`grown by ${maxGrowthBytes + 1} bytes`)]);

  writeFileSync(added, Buffer.alloc(maxFileBytes + 1));
  symlinkSync("../LICENSE", join(root, "metal/link.h"));
  chmodSync(join(root, "NOTICE"), 0o755);
  editJson(join(root, "benchmark.json"), (m) => (m.editableSurfaceByteBudget.maxTotalBytes = 1000));
  const { status, stderr } = await mlxfast(["lint-manifest", "--base", "HEAD"], { cwd: root });
  expect(status).toBe(1);
  for (const reason of [
    `table.h has ${maxFileBytes + 1} bytes`,
    "link.h is not a regular",
    "limit of 1000",
    "NOTICE differs",
    "benchmark.json differs",
  ]) {
    expect(stderr).toContain(reason);
  }
});

const [TRACK, REVISION] = ["fern1.5-8b-cuda-v2", "b".repeat(40)];
const FILES = { "config.json": Buffer.from("{}"), "model.safetensors": Buffer.from("weights") };

async function stamping() {
  const [small, large] = pinsOf(FILES);
  const tree = `/api/models/acme/fern/tree/${REVISION}?recursive=true`;
  const file = (path, size, lfs) => ({ type: "file", path, size, lfs });
  const pages = {
    [tree]: [
      file(large.path, 7, { oid: large.sha256, size: 7 }),
      file("logo.png", 1),
      { type: "directory", path: "d" },
    ],
    "/page2": [file(small.path, 2), file(".gitattributes", 1)],
  };
  const hub = await serve((request) => {
    const { path, response } = request;
    if (!pages[path])
      return sendFile(
        request,
        path === `/acme/fern/resolve/${REVISION}/config.json` ? FILES["config.json"] : undefined,
      );
    response
      .writeHead(200, path === tree ? { link: '</page2>; rel="next"' } : {})
      .end(JSON.stringify(pages[path]));
  });
  const root = copyOfProject();
  const run = (id, ...more) =>
    mlxfast(
      [
        "new-track",
        "--track-id",
        id,
        "--fork-sha",
        "a".repeat(40),
        "--checkpoint",
        `acme/fern@${REVISION}`,
        ...more,
      ],
      {
        cwd: root,
        env: { HF_ENDPOINT: hub.url },
      },
    );
  return { root, run };
}

test("a stamped tree has the new identity and pins, is unarmed, and passes the lint", async () => {
  const { root, run } = await stamping();
  const kept = {
    "latin-1.txt": Buffer.from(`é ${FIXTURE.track_id}`, "latin1"),
    "tests/surface/samples/score.json": Buffer.from(FIXTURE.track_id),
  };
  for (const [name, content] of Object.entries(kept)) await Bun.write(join(root, name), content);
  symlinkSync("latin-1.txt", join(root, "link"));
  git(root, "add", ".");
  git(root, "commit", "-qm", "More");
  expect(await run(TRACK, "--hash-non-lfs")).toMatchObject({ status: 0 });
  for (const [name, content] of Object.entries(kept)) expect(readFileSync(join(root, name))).toEqual(content);
  expect(git(root, "status", "--porcelain", "link")).toBe("");
  const text = (path) => readFileSync(join(root, path), "utf8");
  expect(readManifest(root)).toMatchObject({
    name: "cudafast-fern15-8b",
    contractPath: "fixtures/fern1_5_8b_cuda_v2_track.json",
  });
  expect(readTrack(root)).toMatchObject({
    track_id: TRACK,
    official_scoring_enabled: false,
    timed_prompt_pool: [],
  });
  expect(parsePins(text(FIXTURE.target.manifest_path), "pins")).toEqual(pinsOf(FILES));
  expect(text(".github/workflows/benchmark.yml")).toContain(`[self-hosted, Linux, ${TRACK}]`);
  expect(text("src/weights/reference.ts")).toContain('"acme/fern"');
  expect(
    existsSync(join(root, "src/track", /"(\.\.\/\.\.\/fixtures.*?)"/.exec(text("src/track/track.ts"))[1])),
  ).toBe(true);
  expect(git(root, "grep", "-lF", FIXTURE.track_id, "--", ":!CHANGELOG.md", ":!tests", ":!latin-1.txt")).toBe(
    "src/track/admin/captures.ts",
  );
  expect(git(root, "diff", "--summary")).not.toContain("mode change");
  expect(await mlxfast(["lint-manifest"], { cwd: root })).toMatchObject({ status: 0 });
});

test("a refused stamp changes nothing", async () => {
  const { root, run } = await stamping();
  const refused = (reason) => ({ status: 1, stderr: expect.stringContaining(reason) });
  expect(await run(TRACK)).toMatchObject(refused("no sha256 for config.json. Pass --hash-non-lfs"));
  expect(await run("Fern")).toMatchObject(refused('--track-id is "Fern"'));
  expect(await run(FIXTURE.track_id)).toMatchObject(refused("already names"));
  const ignored = "fixtures/fern1_5_8b_cuda_v2_track.json";
  writeFileSync(join(root, ".git/info/exclude"), ignored);
  for (const obstruct of [(path) => writeFileSync(path, "mine"), (path) => symlinkSync("../NOTICE", path)]) {
    obstruct(join(root, ignored));
    expect(await run(TRACK, "--hash-non-lfs")).toMatchObject(refused("will not be replaced"));
    await Bun.file(join(root, ignored)).delete();
  }
  expect(git(root, "status", "--porcelain")).toBe("");
  writeFileSync(join(root, "draft.txt"), "");
  expect(await run(TRACK, "--hash-non-lfs")).toMatchObject(refused("uncommitted changes"));
});
