import { expect, test } from "bun:test";
import { cpSync, mkdirSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { choose } from "../../src/llm/choose.ts";
import { GEOMETRIES, realTower } from "../../src/synthetic/sizes.ts";
import { builtInTrack } from "../../src/track/track.ts";
import { openCheckpoint } from "../../src/weights/checkpoint.ts";
import { filesOf, loopbackServers, writePins } from "../setup/support.ts";
import { temporaryDirectory, tinyDrafterDirectory, tinyPackDirectory } from "../support/packs.ts";
import { contextFor, hubWith } from "./support.ts";

const serve = loopbackServers();
const tiny = openCheckpoint(tinyPackDirectory());
const REAL = { geometry: GEOMETRIES["27b"], synthetic: false };
const VISION = realTower(REAL.geometry);

async function choice({
  pack = tiny,
  path = temporaryDirectory(),
  gigabytes = 80,
  backend = "cuda",
  context = contextFor(),
  ...options
}) {
  const device = { backend, name: "the card", freeBytes: gigabytes * 1e9, shared: false, prefillRows: 1024 };
  const demand = { usefulSlots: 1, usefulSnapshots: 4, context: options.tokens };
  const chosen = await choose({ path, pack, device, demand, options, context });
  return { ...chosen, said: context.said.join("\n") };
}

test("auto takes the model's own head", async () => {
  const path = temporaryDirectory();
  mkdirSync(join(path, "mtp"));
  cpSync(join(tinyDrafterDirectory("mtp"), "model.safetensors"), join(path, "mtp/mtp.safetensors"));
  expect((await choice({ path })).drafter).toEqual({ mode: "mtp", path: join(path, "mtp") });
  expect((await choice({ path, drafter: "mtp" })).drafter.mode).toBe("mtp");
  expect(await choice({ path, depth: 12 })).toMatchObject({
    maxTentative: 7,
    said: expect.stringContaining("1 to 7"),
  });
});

test.each([
  ["another shape", { ...tiny, synthetic: false }],
  ["random weights of the real shape", { ...REAL, synthetic: true }],
])("the pinned drafters are not fetched for %s", async (_, pack) => {
  const hub = await serve(hubWith({}));
  const chosen = await choice({ pack, context: contextFor(hub.url) });
  expect([chosen.drafter, chosen.maxTentative]).toEqual([undefined, 7]);
  expect(chosen.said).toContain("for another model");
  await expect(choice({ pack, drafter: "dflash", context: contextFor(hub.url) })).rejects.toThrow(
    "--drafter PATH",
  );
  expect(hub.requests).toEqual([]);
});

test("offline, auto falls back to lookup and says why, and a named drafter is an error", async () => {
  const { drafter, said } = await choice({ pack: REAL });
  expect(drafter).toBeUndefined();
  expect(said).toMatch(/Passed over DFlash 2: HF_HUB_OFFLINE[\s\S]*Passed over the pinned MTP head/);
  await expect(choice({ pack: REAL, drafter: "mtp" })).rejects.toThrow("HF_HUB_OFFLINE");
});

test.each([
  [{ gigabytes: 12.3 }, "Passed over DFlash 2: It"],
  [{ backend: "cpu" }, "Passed over DFlash 2: On a CPU"],
])(
  "with %j DFlash 2 is not downloaded, and a head that does not fit the model is passed over",
  async (device, reason) => {
    const files = filesOf(tinyDrafterDirectory("mtp"));
    const hub = await serve(hubWith({ [builtInTrack().mtp_head.upstream_model_id]: files }));
    const directory = temporaryDirectory();
    const env = { MLXFAST_MTP_HEAD_MANIFEST_PATH: writePins(files), MLXFAST_MTP_HEAD_DIR: directory };
    const { drafter, said } = await choice({ pack: REAL, ...device, context: contextFor(hub.url, env) });
    expect(said).toContain(reason);
    expect(hub.requests.filter(({ path }) => /dflash/i.test(path))).toEqual([]);
    expect(readdirSync(directory)).toContain("model.safetensors");
    expect(said).toMatch(/Passed over the pinned MTP head: .*2048/);
    expect(drafter).toBeUndefined();
  },
);

test("named drafters and depths", async () => {
  const drafter = tinyDrafterDirectory("dflash");
  expect(await choice({ drafter, drafterBits: 8 })).toMatchObject({
    maxTentative: 16,
    plan: { drafterBits: 8 },
  });
  expect((await choice({ drafter: "none" })).maxTentative).toBe(0);
  expect((await choice({ drafter: "lookup", depth: 3 })).maxTentative).toBe(3);
  await expect(choice({ drafter: "none", depth: 3 })).rejects.toThrow("Leave out --depth");
  await expect(choice({ drafter: "dflsh" })).rejects.toThrow("Give --drafter");
});

test("images are given up, aloud, only where they do not fit", async () => {
  const pack = { ...REAL, vision: () => ({ geometry: VISION }) };
  const small = { pack, drafter: "none", gigabytes: 9.9 };
  expect(await choice(small)).toMatchObject({
    vision: false,
    said: expect.stringContaining("Images are off"),
  });
  expect((await choice({ ...small, tokens: 2048 })).vision).toBe(true);
  expect((await choice({ ...small, gigabytes: 12.3 })).vision).toBe(true);
  expect(await choice({ ...small, textOnly: true })).toMatchObject({ vision: false, said: "" });
});
