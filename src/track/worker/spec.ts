// Translates between a request's `spec` and what it asks of the engine.

import { refuseRequest } from "../../util/errors.ts";
import { type DrafterMode, MAX_DEPTH } from "../../weights/drafters/types.ts";
import type { Spec } from "./wire.ts";

/** Where one of these is optional, its absence means serial decoding. */
export interface Drafting {
  readonly mode: DrafterMode;
  readonly depth: number;
}

/** For a `spec` that leaves the depth to the engine: what each drafter was trained for. */
const DEFAULT_DEPTH: Readonly<Record<DrafterMode, number>> = { mtp: 3, dflash: 7 };

export function specOf(drafting: Drafting | undefined): Spec {
  return drafting ? { mode: drafting.mode, [drafting.mode]: { depth: drafting.depth } } : { mode: "serial" };
}

/** Such as `serial`, `mtp3` or `dflash7`. */
export function draftingName(drafting: Drafting | undefined): string {
  return drafting ? `${drafting.mode}${drafting.depth}` : "serial";
}

export function specModes(loaded: DrafterMode | undefined): string[] {
  return loaded ? ["serial", loaded] : ["serial"];
}

/** Refuses a depth that is out of range. Clamping it would only make the client reject the echo. */
export function draftingOf({ mode, ...blocks }: Spec, loaded: DrafterMode | undefined): Drafting | undefined {
  if (!specModes(loaded).includes(mode)) {
    refuseRequest(
      `No drafter for the mode "${mode}" is loaded. Ask for ${specModes(loaded).join(" or ")}, ` +
        "or start the worker with that drafter as --drafter.",
    );
  }
  const stray = Object.keys(blocks).find((name) => name !== mode);
  if (stray) refuseRequest(`A ${mode} spec has no ${stray} block. Leave it out.`);
  if (mode !== loaded) return undefined;

  const { depth = DEFAULT_DEPTH[loaded], ...settings } = blocks[loaded] ?? {};
  const [unknown] = Object.keys(settings);
  if (unknown) refuseRequest(`The ${mode} block has no setting ${unknown}. Send depth alone.`);
  if (depth < 1 || depth > MAX_DEPTH[loaded]) {
    refuseRequest(
      `The ${mode} depth is ${depth}. Ask for 1 to ${MAX_DEPTH[loaded]}, or for the serial mode.`,
    );
  }
  return { mode: loaded, depth };
}
