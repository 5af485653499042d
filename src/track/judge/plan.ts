// What one benchmark run is to do, whichever judge does it.

import { basename } from "node:path";
import type { Pin } from "../../hub/pins.ts";
import type { Environment } from "../../util/environment.ts";
import type { Mode, Track } from "../track.ts";
import type { Drafting } from "../worker/spec.ts";

export interface GoldenFile {
  readonly path: string;
  readonly pin?: Pin;
}

export interface PromptFiles {
  /** As a calibration names it. */
  readonly name: string;
  readonly control: GoldenFile;
  readonly candidate: GoldenFile;
}

export interface Pairing {
  /** The tree that runs the control leg. Without one, this tree does. */
  readonly reference?: string;
  readonly calibration?: string;
  readonly hidden?: GoldenFile;
}

/** Relative paths start at the working directory, which is the tree's root. */
export interface Plan {
  readonly track: Track;
  readonly mode: Mode;
  /** The worker's executable, with any arguments that come before its own. */
  readonly engine: readonly string[];
  readonly weights: string;
  readonly drafting?: Drafting;
  /** One, unless the run is paired. */
  readonly prompts: readonly PromptFiles[];
  readonly pairing?: Pairing;
  readonly strict: boolean;
  /** Whether the worker under test has just recorded the golden. */
  readonly selfRecorded: boolean;
  /** Also carries the worker's device and drafter, for which benchd's command line has no room. */
  readonly env: Environment;
}

export function promptOf(file: GoldenFile): PromptFiles {
  return { name: basename(file.path).replace(/(\.golden)?\.json$/, ""), control: file, candidate: file };
}
