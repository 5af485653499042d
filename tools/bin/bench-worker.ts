#!/usr/bin/env -S bun --no-env-file --config=/dev/null
import { buildOnFirstRun } from "./first-run.ts";

await buildOnFirstRun();
await import("../../src/cli/bench-worker.ts");
