// Installs the track's benchmarker from its release channel. Only bytes that match the manifest are kept.

import { chmodSync, existsSync, readFileSync, statSync } from "node:fs";
import { dirname, join, resolve } from "node:path";
import { z } from "zod";
import { bearer, below, getBytes, nameOf, type Say } from "../../hub/http.ts";
import { pinFault, Sha256 } from "../../hub/pins.ts";
import { address, downloadSettings, flag } from "../../hub/settings.ts";
import type { Environment } from "../../util/environment.ts";
import { EngineError } from "../../util/errors.ts";
import { isDirectory } from "../../util/files.ts";
import { sha256 } from "../../util/hashes.ts";
import { isJsonOf, parseJson } from "../../util/json-file.ts";
import { type FileKind, replaceFile } from "../../util/replace-file.ts";

const CHANNEL = "https://raw.githubusercontent.com/Layr-Labs/benchd";
const [BINARY, MANIFEST] = ["benchd", "benchd.manifest.json"];
const MAX_MANIFEST_BYTES = 1e6;
const EXECUTABLE = 0o755;

const BUILDS: Readonly<Record<string, { folder: string; triple: RegExp }>> = {
  "darwin-arm64": { folder: "dist", triple: /^aarch64-apple-darwin/ },
  "linux-arm64": { folder: "dist/linux-aarch64", triple: /^aarch64-.*linux/ },
  "linux-x64": { folder: "dist/linux-x86_64", triple: /^x86_64-.*linux/ },
};

const Manifest = z.object({
  branch: z.string(),
  source_commit: z.string(),
  target_triple: z.string(),
  sha256: Sha256,
  bytes: z.int().positive().max(1e9),
});

const ELSEWHERE = "set BENCHD_BIN_DIR to another folder";
const MANIFEST_KIND: FileKind = {
  name: "benchd's manifest",
  elsewhere: ELSEWHERE,
  ours: (content) => isJsonOf(Manifest, content),
};

/** A binary that the manifest beside it does not describe is someone's own build. */
function binaryKind(manifestPath: string): FileKind {
  const ours = (content: Buffer): boolean =>
    existsSync(manifestPath) && readFileSync(manifestPath, "utf8").includes(sha256(content));
  return { name: "a published benchd", elsewhere: ELSEWHERE, ours };
}

/** A place that holds a manifest and a binary. */
interface Origin {
  name(file: string): string;
  read(file: string, maxBytes: number): Promise<Buffer>;
}

function localOrigin(binary: string, remedy: string): Origin {
  const name = (file: string): string => (file === BINARY ? binary : join(dirname(binary), file));
  return {
    name,
    async read(file) {
      if (existsSync(name(file))) return readFileSync(name(file));
      throw new EngineError(
        "bad_argument",
        `${name(file)} is missing, so benchd cannot be verified. ${remedy}`,
      );
    },
  };
}

function channelOrigin(env: Environment, branch: string, platform: string, say: Say): Origin {
  if (!Object.hasOwn(BUILDS, platform)) {
    const message = `benchd is not published for ${platform}. Build it, and set BENCHD_DIST_LOCAL to its folder.`;
    throw new EngineError("bad_argument", message);
  }
  const channel = {
    url: address(env, "BENCHD_DIST_BASE_URL", CHANNEL),
    credentials: bearer(env.BENCHD_DIST_TOKEN || env.GITHUB_TOKEN),
    accessRemedy: "Set BENCHD_DIST_TOKEN to a token that may read it, or BENCHD_DIST_LOCAL to a copy.",
  };
  const folder = below(channel, `refs/heads/${branch}/${BUILDS[platform].folder}`);
  const settings = { ...downloadSettings(env), offline: false };
  return {
    name: (file) => nameOf(below(folder, file)),
    read: async (file, maxBytes) =>
      (await getBytes(below(folder, file), maxBytes, { settings, say })).content,
  };
}

/** Returns the path of the verified binary. An installed pair is used without the network. */
export async function fetchBenchd(
  root: string,
  env: Environment,
  say: Say,
  platform = `${process.platform}-${process.arch}`,
): Promise<string> {
  const binary = resolve(env.BENCHD_BIN_DIR || join(root, "benchd-bin"), BINARY);
  const manifestPath = join(dirname(binary), MANIFEST);
  const branch = env.BENCHD_BRANCH || "main";
  const local = env.BENCHD_DIST_LOCAL;
  const installed = existsSync(binary) && !flag(env, "BENCHD_REFRESH");
  const remedy = installed
    ? `It was left as it is. Remove ${binary} to install it again.`
    : "Nothing was installed. Check the source and try again.";
  const origin = installed
    ? localOrigin(binary, remedy)
    : local
      ? localOrigin(isDirectory(local) ? join(local, BINARY) : local, remedy)
      : channelOrigin(env, branch, platform, say);
  const refuse = (file: string, fault: string): never => {
    throw new EngineError("bad_argument", `${origin.name(file)} ${fault}. ${remedy}`);
  };

  const text = await origin.read(MANIFEST, MAX_MANIFEST_BYTES);
  const manifest = parseJson(text, origin.name(MANIFEST), Manifest, "bad_argument");
  if (manifest.branch !== branch) refuse(MANIFEST, `is for the branch ${manifest.branch}, not ${branch}`);
  if (BUILDS[platform]?.triple.test(manifest.target_triple) === false) {
    refuse(MANIFEST, `is for ${manifest.target_triple}, but this machine is ${platform}`);
  }
  const content = await origin.read(BINARY, manifest.bytes);
  const fault = pinFault(content, manifest);
  if (fault) refuse(BINARY, fault);

  if (!installed) {
    // The manifest goes first: alone it counts as nothing installed, whereas a binary alone is refused.
    const check = (): void => replaceFile(manifestPath, text, MANIFEST_KIND);
    replaceFile(binary, content, binaryKind(manifestPath), { mode: EXECUTABLE, check });
  } else if ((statSync(binary).mode & 0o100) === 0) {
    chmodSync(binary, EXECUTABLE);
  }
  say(`benchd ${manifest.source_commit} for ${manifest.target_triple} is verified.`);
  return binary;
}
