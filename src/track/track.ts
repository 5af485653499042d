import { existsSync, readFileSync } from "node:fs";
import { join, resolve } from "node:path";
import { z } from "zod";
import builtInFixture from "../../fixtures/bonsai2_27b_mlx_v1_track.json" with { type: "text" };
import type { ModelName, Published } from "../hub/models.ts";
import type { Environment } from "../util/environment.ts";
import { EngineError } from "../util/errors.ts";
import { sha256 } from "../util/hashes.ts";
import { parseJson, readJsonFile } from "../util/json-file.ts";
import type { DrafterMode } from "../weights/drafters/types.ts";

export const LOCAL_MODES = ["local-iterate", "local-submit"] as const;
export type LocalMode = (typeof LOCAL_MODES)[number];
export type Mode = LocalMode | "official";

export const MANIFEST_FILE = "benchmark.json";

const Count = z.int().positive();
const Positive = z.number().positive();

const Manifest = z.object({ trackId: z.string().min(1), contractPath: z.string().min(1) });

const Pin = z.object({
  sha256: z.string().regex(/^[0-9a-f]{64}$/, "a sha256 is 64 lowercase hex digits"),
  bytes: Count,
});
const PoolEntry = Pin.extend({ r2_path: z.string().endsWith(".json") });
export type PoolEntry = z.infer<typeof PoolEntry>;

const Model = z.object({ upstream_model_id: z.string(), upstream_revision: z.string() });
const Drafter = Model.extend({ staging_path: z.string().min(1), permitted_draft_depths: z.array(Count) });

const Fixture = z.object({
  schema_version: z.literal(1),
  track_id: z.string(),
  seed_tokens: Count,
  correctness_steps: Count,
  benchmark_decode_steps: Count,
  local_submit_benchmark_decode_steps: Count,
  vocab_size: Count,
  golden_model_type: z.string(),
  allowed_modes: z.array(z.string()),
  target: Model,
  mtp_head: Drafter,
  dflash_drafter: Drafter,

  official_scoring_enabled: z.boolean(),
  official_pairs: Count,
  official_prefill_warmup_runs: z.int().nonnegative(),
  baseline_reference_commit: z.string(),
  prefill_speedup_floor: Positive,
  decode_speedup_floor: Positive,
  prefill_band_up_tolerance: Positive,
  decode_band_up_tolerance: Positive,
  scored_exponents: z.object({ prefill_gain_exponent: Positive, decode_gain_exponent: Positive }),
  decode_window_includes_seed: z.boolean().default(false),
  timed_token_tolerance_per_thousand: z.int().nonnegative().default(0),
  timed_token_near_tie_relative_gap: z.number().nonnegative().default(0),

  live_goldens: z.array(z.string()),
  timed_prompt_pool: z.array(PoolEntry),
  hidden_correctness_golden: Pin.optional(),
  live_golden_speculative: z.record(z.string(), z.record(z.string(), PoolEntry)).default({}),
});

/** What the judge needs of the track fixture, with the file's path and hash. */
export type Track = z.infer<typeof Fixture> & { readonly path: string; readonly sha256: string };

export function readFixture(path: string): Track {
  return { ...readJsonFile(path, Fixture, "bad_argument"), path, sha256: sha256(readFileSync(path)) };
}

/** The fixture that this program was built with, for a run outside a checkout. */
export function builtInTrack(): Track {
  const bytes = Buffer.from(builtInFixture as unknown as string);
  const path = "the built-in fixture";
  return { ...parseJson(bytes, path, Fixture, "bad_argument"), path, sha256: sha256(bytes) };
}

/** The track that `root`'s benchmark.json names, and where its fixture is. */
export function locateTrack(root: string): { trackId: string; path: string } {
  const manifestPath = resolve(root, MANIFEST_FILE);
  if (!existsSync(manifestPath)) {
    throw new EngineError(
      "bad_argument",
      `There is no ${manifestPath}. Run this from the repository's root.`,
    );
  }
  const { trackId, contractPath } = readJsonFile(manifestPath, Manifest, "bad_argument");
  return { trackId, path: join(root, contractPath) };
}

export function readTrack(root: string): Track {
  const { trackId, path } = locateTrack(root);
  const track = readFixture(path);
  if (track.track_id !== trackId) {
    throw new EngineError(
      "bad_argument",
      `${path} is for the track ${track.track_id}, but ${MANIFEST_FILE} names ${trackId}. Restore both files.`,
    );
  }
  return track;
}

export function checkTrackId(track: Track, { MLXFAST_QWEN_MTP_TRACK_ID: preset }: Environment): void {
  if (preset && preset !== track.track_id) {
    const message = `MLXFAST_QWEN_MTP_TRACK_ID is "${preset}", but this tree is for ${track.track_id}. Unset it.`;
    throw new EngineError("bad_argument", message);
  }
}

export function drafterOf(track: Track, mode: DrafterMode): Track["mtp_head"] {
  return { mtp: track.mtp_head, dflash: track.dflash_drafter }[mode];
}

/** Where the track's fixture says that one of its models is published. */
export function publishedIn(track: Track, name: ModelName): Published {
  const pinned = name === "target" ? track.target : drafterOf(track, name);
  return {
    repository: pinned.upstream_model_id,
    revision: pinned.upstream_revision,
    stagingPath: name === "target" ? undefined : drafterOf(track, name).staging_path,
  };
}

/** The tokens of the timed free run. */
export function decodeSteps(track: Track, mode: Mode): number {
  return mode === "local-submit" ? track.local_submit_benchmark_decode_steps : track.benchmark_decode_steps;
}

export function publicCapturePath(track: Track, mode: LocalMode): string {
  return `correctness_prompts/${track.track_id}/public-${mode}.golden.json`;
}
