// mtp-head.manifest.json: the drafter and depth that a tree asks to be ranked with.

import { lstatSync } from "node:fs";
import { z } from "zod";
import { quote, readJsonFile } from "../util/json-file.ts";
import { type DrafterMode, MAX_DEPTH } from "../weights/drafters/types.ts";
import { drafterOf, type Track } from "./track.ts";
import type { Drafting } from "./worker/spec.ts";

export const DECLARATION_FILE = "mtp-head.manifest.json";

const MAX_BYTES: Readonly<Record<DrafterMode, number>> = { mtp: 2 ** 31, dflash: 2 ** 32 };
/** The file's own range, which holds even when drafting is off. */
const MAX_DECLARED_DEPTH: Readonly<Record<DrafterMode, number>> = { mtp: 8, dflash: MAX_DEPTH.dflash };
const RETIRED_SOURCES = ["remote", "in_branch"];

export interface Declaration {
  /** The drafter that a resident loads, even for a serial run. */
  readonly decoder: DrafterMode;
  readonly drafting?: Drafting;
}

const Spec = z.strictObject({
  decoder: z.enum(["mtp", "dflash"]).default("mtp"),
  enabled: z.boolean().default(false),
  num_speculative_tokens: z.int().default(0),
});

const Fields = z.looseObject({
  source: z.string().default("pinned"),
  max_bytes: z.int().optional(),
  bytes: z.int().default(0),
  /** This key is mlxfast's own, and the track ignores it. With it, a depth past the decoder's greatest means the greatest. */
  fit_depth: z.boolean().default(false),
  spec: Spec.prefault({}),
});

/** Why a run of the track cannot draft so, if it cannot. */
export function draftingFault(track: Track, { mode, depth }: Drafting): string | undefined {
  if (!track.allowed_modes.includes(mode)) return `the track allows only ${track.allowed_modes.join(", ")}`;
  const depths = drafterOf(track, mode).permitted_draft_depths;
  if (!depths.includes(depth)) return `the track permits the ${mode} depths ${depths.join(", ")}`;
}

/** The track ignores unknown keys, so a misspelt one would leave the run serial with no warning. */
function misplaced(key: string, value: unknown): string | undefined {
  const bare = (name: string): string => name.toLowerCase().replace(/[^a-z]/g, "");
  const among = (shape: object, name: string): string | undefined =>
    Object.keys(shape).find((known) => bare(known) === bare(name));
  const twin = among(Fields.shape, key);
  if (twin) return twin === key ? undefined : `it has no effect unless it is spelt "${twin}"`;
  if (among(Spec.shape, key.replace(/^spec/i, "")) || /^(draft|mtp|dflash)?(depth|len)$/.test(bare(key))) {
    return `it has no effect here. "spec" is an object that holds ${Object.keys(Spec.shape).join(", ")}`;
  }
  const inner = Object.keys(typeof value === "object" ? (value ?? {}) : {}).find(
    (name) => bare(name) === "spec" || among(Spec.shape, name),
  );
  return inner && `its ${quote(inner)} has no effect, since only the top level's "spec" is read`;
}

function depthOf({ spec, fit_depth }: z.infer<typeof Fields>, track: Track): number {
  const { decoder, num_speculative_tokens: depth } = spec;
  if (!fit_depth || depth > MAX_DEPTH.dflash || !track.allowed_modes.includes(decoder)) return depth;
  return Math.min(depth, Math.max(...drafterOf(track, decoder).permitted_draft_depths));
}

function* faults(fields: z.infer<typeof Fields>, track: Track): Generator<[key: string, fault: string]> {
  const { decoder, enabled } = fields.spec;
  const depth = depthOf(fields, track);
  const { source, bytes, max_bytes: most = MAX_BYTES[decoder] } = fields;
  for (const [key, value] of Object.entries(fields)) {
    const fault = misplaced(key, value);
    if (fault) yield [key, fault];
  }
  if (source !== "pinned") {
    const fault = RETIRED_SOURCES.includes(source) ? "would bring its own weights" : "is unknown";
    yield ["source", `${quote(source)} ${fault}, and the track takes only "pinned"`];
  }
  if (most < 1 || most > MAX_BYTES[decoder]) {
    yield ["max_bytes", `${most} is outside 1 to ${MAX_BYTES[decoder]}, the range for ${decoder}`];
  } else if (bytes < 0 || bytes > most) {
    yield ["bytes", `${bytes} is outside 0 to ${most}, the range that max_bytes gives`];
  }
  const key = "spec.num_speculative_tokens";
  if (depth < 0 || depth > MAX_DECLARED_DEPTH[decoder]) {
    yield [key, `${depth} is outside 0 to ${MAX_DECLARED_DEPTH[decoder]}, the range for ${decoder}`];
  } else if (enabled && depth > 0) {
    const fault = draftingFault(track, { mode: decoder, depth });
    if (fault) yield [key, `it asks for ${decoder} at depth ${depth}, but ${fault}`];
  }
}

/** No file means the MTP head, run serially. A broken one, or a broken link, is refused. */
export function readDeclaration(path: string, track: Track): Declaration {
  if (!lstatSync(path, { throwIfNoEntry: false })) return { decoder: "mtp" };
  const schema = Fields.superRefine((fields, context) => {
    for (const [key, message] of faults(fields, track)) {
      context.addIssue({ code: "custom", path: key.split("."), message });
    }
  });
  const fields = readJsonFile(path, schema, "bad_argument");
  const [{ decoder, enabled }, depth] = [fields.spec, depthOf(fields, track)];
  return enabled && depth > 0 ? { decoder, drafting: { mode: decoder, depth } } : { decoder };
}
