import { expect, test } from "bun:test";
import { openBackend } from "../../src/backends/open.ts";
import { openDrafter } from "../../src/checkpoint/drafter.ts";
import { DRAFTER_MODES } from "../../src/checkpoint/drafter-types.ts";
import { openPack } from "../../src/checkpoint/pack.ts";
import { Engine } from "../../src/engine/engine.ts";
import { fixedDepth } from "../../src/engine/policies.ts";
import { freeRun } from "../../src/engine/round.ts";
import { Random } from "../../src/synthetic/random.ts";
import { buildLibraries } from "../../tools/native/build.ts";
import { tinyDrafterDirectory, tinyPackDirectory } from "../support/packs.ts";

await buildLibraries({ only: ["cpu"] });

test.each([...DRAFTER_MODES])(
  "on the tiny target, some rounds of the tiny %s drafter accept and some reject",
  (mode) => {
    using pack = openPack(tinyPackDirectory());
    using drafter = openDrafter(tinyDrafterDirectory(mode), pack.geometry);
    using backend = openBackend({ backend: "cpu", precision: "fast" });
    const engine = new Engine(backend, pack, { drafter });
    using sequence = engine.open({ drafted: true });
    const random = new Random(1);
    const prompt = Array.from({ length: 16 }, () => random.below(pack.geometry.vocab));
    const anchor = engine.prefill(sequence, prompt).token;
    const rounds = freeRun(engine, { sequence, anchor }, 128, fixedDepth(2));
    // Guesses at random would be right in one round of 1,024.
    expect(rounds.filter(({ accepted }) => accepted > 0).length).toBeGreaterThan(1);
    expect(rounds.filter(({ accepted, drafts }) => accepted < drafts.length).length).toBeGreaterThan(1);
  },
  300_000,
);
