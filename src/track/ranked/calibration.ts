// What a box's control leg costs when the box is healthy. A calibration can stop a run but never moves a score.

import { z } from "zod";
import { Commit } from "../../hub/pins.ts";
import { EngineError } from "../../util/errors.ts";
import { refuseNewer } from "../../util/format-version.ts";
import { checkJson, readJsonFile } from "../../util/json-file.ts";
import type { FileKind } from "../../util/replace-file.ts";
import { AXES, type Axis, rankedTimes } from "../judge/composite.ts";
import type { TokenTimes } from "../judge/window.ts";
import type { Track } from "../track.ts";

export const CALIBRATION_VERSION = 3;
/** Stands where benchd names its commit, when the built-in judge did the measuring. */
export const NO_BENCHD = "0".repeat(40);
const MAX_VARIATION = 0.01;

const Mean = z.number().positive();
const Variation = z.number().min(0).max(MAX_VARIATION);
const Low = z.number().positive().max(1);
const High = z.number().min(1);

const Band = z.strictObject({
  prompt: z.string().min(1),
  passes: z.int().min(2),
  prefill_seconds_per_token_mean: Mean,
  decode_seconds_per_token_mean: Mean,
  prefill_cv: Variation,
  decode_cv: Variation,
  prefill_band_low: Low,
  prefill_band_high: High,
  decode_band_low: Low,
  decode_band_high: High,
});
export type Band = z.infer<typeof Band>;

const Header = z.strictObject({
  track_id: z.string(),
  box: z.string().min(1),
  reference_commit: Commit,
  captured_at: z.iso.datetime({ offset: true }),
  benchd_source_commit: z.string(),
  gates: z.unknown().optional(),
});

const Current = Header.extend({
  version: z.literal([2, CALIBRATION_VERSION]),
  prompts: z
    .array(Band)
    .min(1)
    .refine(
      (bands) => new Set(bands.map(({ prompt }) => prompt)).size === bands.length,
      "a prompt is named twice",
    ),
});
export type Calibration = z.infer<typeof Current>;

/** One prompt, whose keys lie at the top level. */
const First = Header.extend({ version: z.literal(1), ...Band.shape }).transform(
  (flat): Calibration => ({
    ...Header.strip().parse(flat),
    version: 2,
    prompts: [Band.strip().parse(flat)],
  }),
);

export const CALIBRATION_FILE: FileKind = {
  name: "a calibration",
  elsewhere: "name another file",
  receipt: true,
};

/** What a calibration must have been measured for. */
export interface Subject {
  readonly trackId: string;
  readonly commit: string | undefined;
  /** Any box will do if this is not known. */
  readonly box?: string;
  readonly prompts: readonly string[];
}

export function readCalibration(path: string, { trackId, commit, box, prompts }: Subject): Calibration {
  const refuse = (fault: string): never => {
    throw new EngineError("bad_argument", `${path} ${fault}. Calibrate again with tools/calibrate-box.sh.`);
  };
  const json = readJsonFile(path, z.looseObject({}), "bad_argument");
  refuseNewer(path, json.version, CALIBRATION_VERSION, "bad_argument");
  const file = checkJson<Calibration>(json, path, json.version === 1 ? First : Current, "bad_argument");
  if (file.track_id !== trackId) refuse(`is for the track ${file.track_id}, not ${trackId}`);
  if (box && file.box !== box) refuse(`is for the box ${file.box}, not ${box}`);
  if (file.reference_commit !== commit) {
    refuse(`is for the commit ${file.reference_commit}, but the control leg runs ${commit ?? "outside git"}`);
  }
  const missing = prompts.find((name) => !file.prompts.some(({ prompt }) => prompt === name));
  if (missing) refuse(`has no band for the prompt ${missing}`);
  return file;
}

/** For a judge that checks the file itself. */
export function boxOf(path: string): string {
  return readJsonFile(path, z.object({ box: Header.shape.box }), "bad_argument").box;
}

/**
 * Only a slow control leg is a fault, since only that flatters the candidate. Up to version 2 a file sets its own band,
 * and if benchd wrote it, its decode time includes the seed. From version 3 the fixture sets both.
 */
export function bandFault(
  track: Track,
  file: Calibration,
  band: Band,
  measured: TokenTimes,
): string | undefined {
  const early = file.version < 3;
  const withSeed = early && !file.benchd_source_commit.startsWith("built-in judge");
  const times = withSeed ? { ...measured, decode: measured.decodeWithSeed } : rankedTimes(track, measured);
  for (const axis of AXES) {
    const high = early ? band[`${axis}_band_high`] : 1 + track[`${axis}_band_up_tolerance`];
    const most = band[`${axis}_seconds_per_token_mean`] * high;
    if (times[axis] <= most) continue;
    const [taken, allowed] = [times[axis], most].map((seconds) => (1000 * seconds).toPrecision(4));
    return (
      `SERIAL-CONTROL-LEG-OUTSIDE-BAND: on ${band.prompt}, ${axis} took ${taken} ms a token, and the band ends at ` +
      `${allowed}. End other work on this box, or calibrate it again.`
    );
  }
}

/** Refuses passes that vary too much to give a band. */
export function bandOf(track: Track, prompt: string, passes: readonly Record<Axis, number>[]): Band {
  const [prefill, decode] = AXES.map((axis) => {
    const mean = passes.reduce((sum, pass) => sum + pass[axis], 0) / passes.length;
    const squares = passes.reduce((sum, pass) => sum + (pass[axis] - mean) ** 2, 0);
    const variation = Math.sqrt(squares / (passes.length - 1)) / mean;
    if (variation <= MAX_VARIATION) return { mean, variation };
    throw new EngineError(
      "device_failure",
      `On ${prompt}, ${axis} varies by ${(100 * variation).toFixed(2)}% over ${passes.length} passes, and the limit ` +
        `is ${100 * MAX_VARIATION}%. No calibration was written. End other work on this box and try again.`,
    );
  });
  return {
    prompt,
    passes: passes.length,
    prefill_seconds_per_token_mean: prefill.mean,
    decode_seconds_per_token_mean: decode.mean,
    prefill_cv: prefill.variation,
    decode_cv: decode.variation,
    prefill_band_low: 1 - track.prefill_band_down_tolerance,
    prefill_band_high: 1 + track.prefill_band_up_tolerance,
    decode_band_low: 1 - track.decode_band_down_tolerance,
    decode_band_high: 1 + track.decode_band_up_tolerance,
  };
}
