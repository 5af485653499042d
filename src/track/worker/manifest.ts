// What this runner says that it can do. The conformance kit holds the hello to it.

import { version } from "../../../package.json";
import { FORMAT_SETTINGS } from "../../weights/config.ts";
import { MAX_DEPTH } from "../../weights/drafters/types.ts";
import type { Reply } from "./wire.ts";

export const RUNNER_ID = "layr/qwen35";

/** Compact JSON. The digest depends on the order of the keys, which the protocol fixes. */
export function runnerManifest(backend: string): string {
  const drafted = Object.entries(MAX_DEPTH).map(([mode, most]) => ({
    mode,
    drafter: "assistantCheckpoint",
    state: "requestStateful",
    depth: [1, most],
  }));
  return JSON.stringify({
    schemaVersion: 1,
    runnerID: RUNNER_ID,
    modelTypes: [FORMAT_SETTINGS.model_type],
    backend,
    engine: {
      supportsPrefixReuse: false,
      supportsPagedKV: false,
      supportsCompiledDecode: true,
      supportsPackedPrefill: false,
      supportsMTP: true,
      supportsCompactRecurrentMTPReplay: true,
    },
    kvBackends: ["contiguous"],
    decoders: [{ mode: "serial", drafter: "none", state: "stateless", depth: null }, ...drafted],
    regimes: ["freeRun", "teacherForced"].map((timing) => ({
      batch: "single",
      timing,
      perStreamTiming: false,
    })),
    multimodal: false,
    recurrentLayers: true,
    requiresKeepMask: false,
  });
}

export function runnerIdentity(backend: string): NonNullable<Reply["runner"]> {
  return {
    id: RUNNER_ID,
    model_type: FORMAT_SETTINGS.model_type,
    manifest_sha256: new Bun.CryptoHasher("sha256").update(runnerManifest(backend)).digest("hex"),
    build: `mlxfast-${version}`,
  };
}
