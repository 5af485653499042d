#!/usr/bin/env bash
# Runs the tests, after getting Bun and the dependencies if they are missing. Arguments go to `bun test`.
set -euo pipefail

CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
# shellcheck source=tools/bootstrap.sh
. tools/bootstrap.sh
bootstrap
[ "$#" -eq 0 ] || exec bun test "$@"

# Two processes share the files. Both would build what is stale, so that is done first.
bun tools/build.ts
exec bun test --parallel=2 --no-isolate
