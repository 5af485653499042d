#!/usr/bin/env -S bun --no-env-file --config=/dev/null
// The `bench-worker` entry point.

import { runWorker } from "./track/worker/worker.ts";

process.exitCode = await runWorker(process.argv.slice(2));
