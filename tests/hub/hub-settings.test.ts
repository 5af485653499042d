// The variables and files that huggingface_hub reads, in its order.

import { expect, test } from "bun:test";
import { mkdirSync, writeFileSync } from "node:fs";
import { join } from "node:path";
import { hubOf, locateModel } from "../../src/hub/models.ts";
import { downloadSettings } from "../../src/hub/settings.ts";
import { snapshotOf } from "../../src/weights/hub-cache.ts";
import { temporaryDirectory } from "../support/checkpoints.ts";

test.each([
  [{}, "/me/.cache/huggingface/hub"],
  [{ XDG_CACHE_HOME: "/x" }, "/x/huggingface/hub"],
  [{ XDG_CACHE_HOME: "/x", HF_HOME: "~/hf" }, "/me/hf/hub"],
  [{ HF_HOME: "/hf", HUGGINGFACE_HUB_CACHE: "/old" }, "/old"],
  [{ HF_HUB_CACHE: "~/new", HUGGINGFACE_HUB_CACHE: "/old" }, "/me/new"],
])("with %j the cache is %s", (env, cache) => {
  expect(snapshotOf({ HOME: "/me", ...env }, "a/b", "c")).toBe(`${cache}/models--a--b/snapshots/c`);
});

test("a model that the track's scripts have fetched is used where it is", () => {
  const HOME = temporaryDirectory();
  const folder = join(HOME, ".cache/huggingface/hub/models--a--b");
  mkdirSync(folder, { recursive: true });
  expect(snapshotOf({ HOME, XDG_CACHE_HOME: "/x" }, "a/b", "c")).toBe(join(folder, "snapshots/c"));
});

test("the token is a variable's, or else the one that `hf auth login` saved", () => {
  const HF_HOME = temporaryDirectory();
  const sent = (env) => hubOf({ HF_HOME, ...env }).credentials.authorization;
  expect(sent({})).toBeUndefined();
  writeFileSync(join(HF_HOME, "token"), "saved\r\n");
  expect(sent({})).toBe("Bearer saved");
  expect(sent({ HUGGING_FACE_HUB_TOKEN: "old" })).toBe("Bearer old");
  expect(sent({ HUGGING_FACE_HUB_TOKEN: "old", HF_TOKEN: "new" })).toBe("Bearer new");
  expect(sent({ HF_TOKEN_PATH: join(HF_HOME, "absent") })).toBeUndefined();
  expect(sent({ HF_HUB_DISABLE_IMPLICIT_TOKEN: "1", HF_TOKEN: "new" })).toBeUndefined();
});

test("TRANSFORMERS_OFFLINE stands in for HF_HUB_OFFLINE", () => {
  expect(downloadSettings({ TRANSFORMERS_OFFLINE: "1" }).offline).toBe(true);
  expect(downloadSettings({ TRANSFORMERS_OFFLINE: "1", HF_HUB_OFFLINE: "0" }).offline).toBe(false);
});

test.each([
  ["target", "MLXFAST_REFERENCE", "MLXFAST_REFERENCE_MODEL_REPO"],
  ["mtp", "MLXFAST_MTP_HEAD", "MLXFAST_MTP_HEAD_REPO"],
  ["dflash", "MLXFAST_DFLASH_DRAFTER", "MLXFAST_DFLASH_DRAFTER_REPO"],
])("variables name the %s model's repository, revision and free space", (name, prefix, repository) => {
  const env = {
    HOME: "/me",
    [repository]: "a/b",
    [`${prefix}_REVISION`]: "c",
    [`${prefix}_MIN_FREE_GIB`]: "2",
  };
  expect(locateModel(name, env)).toMatchObject({
    bases: [{ url: expect.stringMatching(/\/a\/b\/resolve\/c$/) }],
    minFreeBytes: 2 ** 31,
  });
});

test("a variable sets the slowest connection that is kept", () => {
  expect(downloadSettings({ MLXFAST_REFERENCE_DOWNLOAD_MIN_BYTES_PER_SECOND: "7" }).minBytesPerSecond).toBe(
    7,
  );
});
