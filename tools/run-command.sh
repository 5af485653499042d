#!/usr/bin/env bash
# Runs one of this tree's mlxfast commands in the caller's folder. It builds only if there is no executable,
# since benchd calls some of these commands between timed windows.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." && pwd)
if [ ! -x "$root/.build/release/mlxfast" ]; then
  (
    cd -- "$root"
    # shellcheck source=tools/bootstrap.sh
    . tools/bootstrap.sh
    bootstrap
    bun tools/build.ts >&2
  )
fi
MLXFAST_SCRIPT_ROOT=$root exec "$root/.build/release/mlxfast" "$@"
