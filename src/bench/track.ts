import { existsSync, readFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { z } from "zod";
import { readJsonFile } from "../checkpoint/json-file.ts";
import { EngineError } from "../errors.ts";
import { sha256 } from "./hashes.ts";

export const LOCAL_MODES = ["local-iterate", "local-submit"] as const;
export type LocalMode = (typeof LOCAL_MODES)[number];

const Count = z.int().positive();

const Manifest = z.object({ trackId: z.string().min(1), contractPath: z.string().min(1) });

const Fixture = z.object({
  schema_version: z.literal(1),
  track_id: z.string(),
  seed_tokens: Count,
  correctness_steps: Count,
  benchmark_decode_steps: Count,
  local_submit_benchmark_decode_steps: Count,
  prefill_speedup_floor: z.number().positive(),
  decode_speedup_floor: z.number().positive(),
  vocab_size: Count,
  golden_model_type: z.string(),
  target: z.object({ upstream_model_id: z.string(), upstream_revision: z.string() }),
});

/** What the judge needs of the track fixture, and the hash of the whole file. */
export type Track = z.infer<typeof Fixture> & { readonly sha256: string };

/** Reads `root`'s benchmark.json and the fixture that it names. */
export function readTrack(root: string): Track {
  const manifestPath = resolve(root, "benchmark.json");
  if (!existsSync(manifestPath)) {
    throw new EngineError(
      "bad_argument",
      `There is no ${manifestPath}. Run this from the repository's root.`,
    );
  }
  const { trackId, contractPath } = readJsonFile(manifestPath, Manifest, "bad_argument");
  const path = join(root, contractPath);
  const fixture = readJsonFile(path, Fixture, "bad_argument");
  if (fixture.track_id !== trackId) {
    throw new EngineError(
      "bad_argument",
      `${path} is for the track ${fixture.track_id}, but ${manifestPath} names ${trackId}. Restore both files.`,
    );
  }
  return { ...fixture, sha256: sha256(readFileSync(path)) };
}

/** The tokens of the timed free run. */
export function decodeSteps(track: Track, mode: LocalMode): number {
  return mode === "local-iterate" ? track.benchmark_decode_steps : track.local_submit_benchmark_decode_steps;
}

export function publicCapturePath(track: Track, mode: LocalMode): string {
  return `correctness_prompts/${track.track_id}/public-${mode}.golden.json`;
}
