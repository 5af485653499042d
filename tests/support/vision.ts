import { join } from "node:path";
import { writeSyntheticPack } from "../../src/synthetic/pack.ts";
import { temporaryDirectory } from "./packs.ts";

let pack: string | undefined;

/** `tinyPackDirectory` with a vision tower, written once per test process. Treat it as read-only. */
export function tinyVisionPackDirectory(): string {
  if (pack === undefined) {
    const output = join(temporaryDirectory(), "tiny-vision");
    writeSyntheticPack({ size: "tiny", seed: 1, output, vision: true });
    pack = output;
  }
  return pack;
}
