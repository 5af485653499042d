#!/usr/bin/env bun
import { buildOnFirstRun } from "./first-run.ts";

await buildOnFirstRun();
await import("../../src/cli/bench-worker.ts");
