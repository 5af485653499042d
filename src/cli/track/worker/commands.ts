// Lets `mlxfast` stand in for a bench-worker that is not there.

import type { Script } from "../script.ts";

function workerVerb(name: string, description: string): Script {
  return {
    meta: { name, description },
    main: async (words) => (await import("./worker.ts")).runWorker([name, ...words]),
  };
}

export const runtimeWorker = workerVerb("runtime-worker", "Serve Engine Protocol v1, as bench-worker does");
export const resident = workerVerb(
  "resident",
  "Serve Engine Protocol v1 on a Unix socket, as bench-worker resident does",
);
