#!/usr/bin/env bash
# Builds whatever is missing or out of date, then runs `mlxfast` in the caller's folder.
set -euo pipefail

root=$(CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")" && pwd)
(
  cd -- "$root"
  # shellcheck source=tools/bootstrap.sh
  . tools/bootstrap.sh
  bootstrap
  bun tools/build.ts
) >&2 </dev/null
exec "$root/.build/release/mlxfast" "$@"
