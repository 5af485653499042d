#!/bin/sh
# Runs a command with `--backend metal` served by the emulator, which is built first if it is out of date.
set -eu

if [ "$#" -eq 0 ]; then
  echo "Give a command, for example: $0 bun src/cli/main.ts doctor --backend metal" >&2
  exit 2
fi
BENCH_WORKER_LIBRARY_DIR=$(bun "$(dirname "$0")/metal-emulator/build.ts")
export BENCH_WORKER_LIBRARY_DIR
exec "$@"
