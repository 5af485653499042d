// The options that the commands of local runs share.

import { draftingFault } from "../../track/declaration.ts";
import type { Track } from "../../track/track.ts";
import type { Drafting } from "../../track/worker/spec.ts";
import { refuseArgument } from "../../util/errors.ts";
import { MAX_DEPTH } from "../../weights/drafters/types.ts";
import { type OptionDef, parseCount } from "../options.ts";

export const runArgs = {
  "mtp-depth": {
    type: "string",
    valueHint: "N",
    description: `Draft with the MTP head, 1 to ${MAX_DEPTH.mtp} deep`,
  },
  "dflash-depth": {
    type: "string",
    valueHint: "N",
    description: `Draft with DFlash 2, 1 to ${MAX_DEPTH.dflash} deep`,
  },
  synthetic: {
    type: "string",
    valueHint: "SIZE",
    bare: "tiny",
    description:
      "Use seeded random weights of a size that synth writes, and download nothing (tiny without a value)",
  },
} as const satisfies Record<string, OptionDef>;

export type DepthArgs = { readonly "mtp-depth"?: string; readonly "dflash-depth"?: string };

export function chooseDrafting(given: DepthArgs, track: Track): Drafting | undefined {
  const [drafting, other] = (["mtp", "dflash"] as const).flatMap((mode) => {
    const text = given[`${mode}-depth`];
    return text === undefined ? [] : [{ mode, depth: parseCount(`--${mode}-depth`, text, MAX_DEPTH[mode]) }];
  });
  if (other) refuseArgument("--mtp-depth and --dflash-depth exclude each other. Give one.");
  const fault = drafting && draftingFault(track, drafting);
  return fault ? refuseArgument(`--${drafting.mode}-depth is ${drafting.depth}, but ${fault}.`) : drafting;
}
