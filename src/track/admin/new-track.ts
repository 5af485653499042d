// Gives a copy of this repository the identity of another track.

import { isUtf8 } from "node:buffer";
import { existsSync, lstatSync, readFileSync } from "node:fs";
import { basename, join } from "node:path";
import { z } from "zod";
import type { Say } from "../../hub/http.ts";
import { pinCheckpoint, type Revision } from "../../hub/hub-tree.ts";
import { formatPins, RelativePath } from "../../hub/pins.ts";
import type { Environment } from "../../util/environment.ts";
import { EngineError, refuseArgument } from "../../util/errors.ts";
import { readJsonFile } from "../../util/json-file.ts";
import { checkReplaceable, type FileKind, removeFile, replaceFile } from "../../util/replace-file.ts";
import { MANIFEST_FILE } from "../track.ts";
import { git, gitList } from "./git.ts";
import { readManifest } from "./manifest.ts";

export const TRACK_ID = /^([a-z0-9][a-z0-9.]*-[a-z0-9][a-z0-9-]*)-(mlx|cuda)-v\d+$/;

/** Records of what was published and of what earlier releases wrote, which stay true. */
const UNTOUCHED = ["src/track/admin/captures.ts", "tests/surface/samples/", "CHANGELOG.md"];
/** The one source file that names the target. */
const DEFAULT_REFERENCE = "src/weights/reference.ts";

const Template = z.looseObject({
  target: z.looseObject({
    upstream_model_id: z.string(),
    upstream_revision: z.string(),
    manifest_path: RelativePath,
  }),
});

export interface NewTrack {
  readonly trackId: string;
  readonly forkSha: string;
  readonly checkpoint: Revision;
  /** The ranked runner's. The default follows the id's platform. */
  readonly os?: string;
  readonly hashSmall: boolean;
}

/** One pass, so that a new name that contains an old one is left alone. */
function substitute(text: string, pairs: Readonly<Record<string, string>>): string {
  const olds = Object.keys(pairs).sort((a, b) => b.length - a.length);
  return text.replace(new RegExp(olds.map((old) => RegExp.escape(old)).join("|"), "g"), (old) => pairs[old]);
}

/** Works everything out before it writes, and commits nothing. Returns the paths that it wrote. */
export async function stampTrack(
  root: string,
  plan: NewTrack,
  env: Environment,
  say: Say,
): Promise<string[]> {
  const { trackId, checkpoint } = plan;
  const old = readManifest(root);
  if (old.trackId === trackId) {
    throw new EngineError("bad_argument", `${MANIFEST_FILE} already names ${trackId}. Choose another id.`);
  }
  if (git(root, "status", "--porcelain") !== "") {
    throw new EngineError(
      "bad_argument",
      `${root} has uncommitted changes, which would hide in the diff. Commit them first.`,
    );
  }
  const [, model, platform] = TRACK_ID.exec(trackId) ?? [];
  const contractPath = `fixtures/${trackId.replace(/[.-]/g, "_")}_track.json`;
  if (existsSync(join(root, contractPath)) && git(root, "ls-files", contractPath) !== "") {
    refuseArgument(
      `This tree already has ${contractPath}. Name it and ${trackId} in ${MANIFEST_FILE}, or choose another id.`,
    );
  }
  const names = {
    [old.trackId]: trackId,
    [basename(old.contractPath)]: basename(contractPath),
    // The longer name is another project's, and maps to itself.
    [`${old.name}-engine`]: `${old.name}-engine`,
    [old.name]: `${platform}fast-${model.replaceAll(".", "")}`,
  };
  const { target } = readJsonFile(join(root, old.contractPath), Template, "bad_argument");
  const pins = await pinCheckpoint(checkpoint, plan.hashSmall, env, say);

  const os = plan.os ?? (platform === "mlx" ? "macOS" : "Linux");
  const extra: Record<string, Record<string, string>> = {
    [`.github/workflows/${old.runner.workflow}`]: {
      "self-hosted, macOS": `self-hosted, ${os}`,
      "self-hosted, Linux": `self-hosted, ${os}`,
    },
    [DEFAULT_REFERENCE]: {
      [target.upstream_model_id]: checkpoint.repository,
      [target.upstream_revision]: checkpoint.revision,
    },
  };
  const texts = new Map<string, string>();
  const tracked = gitList(root, "ls-files").filter((path) =>
    lstatSync(join(root, path), { throwIfNoEntry: false })?.isFile(),
  );
  for (const path of tracked.filter((path) => !UNTOUCHED.some((start) => path.startsWith(start)))) {
    const content = readFileSync(join(root, path));
    if (content.includes(0) || !isUtf8(content)) continue;
    const text = substitute(content.toString(), { ...names, ...extra[path] });
    if (text !== content.toString()) texts.set(path, text);
  }

  const fixture = {
    ...JSON.parse(texts.get(old.contractPath) ?? "{}"),
    official_scoring_enabled: false,
    baseline_reference_commit: `${trackId.toUpperCase().replaceAll(".", "-")}-PENDING-ORGANIZER`,
    mlx_swift_lm_revision: plan.forkSha,
    target: { ...target, upstream_model_id: checkpoint.repository, upstream_revision: checkpoint.revision },
    live_golden: undefined,
    live_goldens: [],
    timed_prompt_pool: [],
    live_golden_speculative: {},
    hidden_correctness_golden: undefined,
  };
  texts.delete(old.contractPath);
  texts.set(contractPath, `${JSON.stringify(fixture, null, 2)}\n`);
  texts.set(target.manifest_path, formatPins(checkpoint.repository, checkpoint.revision, pins));

  // Git keeps what a tracked file held, since the tree is clean.
  const kindOf = (name: string): FileKind => ({
    name: "a committed file",
    ours: () => tracked.includes(name),
  });
  for (const name of texts.keys()) checkReplaceable(join(root, name), kindOf(name));
  for (const [name, text] of texts) replaceFile(join(root, name), text, kindOf(name));
  if (contractPath !== old.contractPath) removeFile(join(root, old.contractPath), kindOf(old.contractPath));
  return [...texts.keys()].sort();
}
