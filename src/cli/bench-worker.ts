#!/usr/bin/env bun
// The `bench-worker` entry point.

import { runWorker } from "./track/worker/worker.ts";

process.exitCode = await runWorker(process.argv.slice(2));
