import { sha256 } from "../../src/util/hashes.ts";
import { sendFile } from "../setup/support.ts";
import { temporaryDirectory } from "../support/packs.ts";

export const COMMIT = "c".repeat(40);

/** Answers as the hub does, for `repositories`: by name, each file's content by its path. */
export const hubWith = (repositories) => (request) => {
  const { path, response } = request;
  const [, name, kind] = /^\/api\/models\/([^/]+\/[^/]+)\/(revision|tree)\//.exec(path) ?? [];
  if (!kind) {
    const [, repository, file] = /^\/([^/]+\/[^/]+)\/resolve\/[0-9a-f]{40}\/(.+)$/.exec(path) ?? [];
    return sendFile(request, repositories[repository]?.[file]);
  }
  if (!repositories[name]) return response.writeHead(404).end();
  const entries = Object.entries(repositories[name]).map(([path, content]) => ({
    type: "file",
    path,
    size: content.length,
    lfs: /\.(gguf|safetensors)$/.test(path) ? { oid: sha256(content), size: content.length } : undefined,
  }));
  response.end(JSON.stringify(kind === "tree" ? entries : { sha: COMMIT }));
};

/** A setup context with an empty cache. It can reach the hub at `url`, or nothing. */
export function contextFor(url, env = {}) {
  const said = [];
  const home = temporaryDirectory();
  const hub = url ? { HF_ENDPOINT: url } : { HF_HUB_OFFLINE: "1" };
  const quick = {
    MLXFAST_REFERENCE_DOWNLOAD_RETRY_SECONDS: "0.001",
    MLXFAST_WEIGHTS_PATH: `${home}/weights`,
  };
  return {
    env: { HF_HOME: home, ...hub, ...quick, ...env },
    said,
    say: (line) => said.push(line),
    screen: { write() {} },
  };
}
