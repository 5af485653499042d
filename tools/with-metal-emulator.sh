#!/bin/sh
# Runs a command with `--backend metal` served by the emulator, which is built first if it is out of date.
set -eu

usage="Usage: $0 COMMAND...
Runs it with Metal emulated, for example: $0 bun src/cli/main.ts doctor --backend metal"
case "${1:-}" in
  "")
    echo "$usage" >&2
    exit 2
    ;;
  -h | --help)
    echo "$usage"
    exit 0
    ;;
esac
BENCH_WORKER_LIBRARY_DIR=$(bun "$(dirname "$0")/metal-emulator/build.ts")
# What is stored about the emulator stays beside it, and out of the user's cache.
BENCH_WORKER_TUNING_DIR=${BENCH_WORKER_TUNING_DIR:-$BENCH_WORKER_LIBRARY_DIR/tuning}
export BENCH_WORKER_LIBRARY_DIR BENCH_WORKER_TUNING_DIR
exec "$@"
