#!/usr/bin/env bash
# Runs the tests, after getting Bun and the dependencies if they are missing. Arguments go to `bun test`.
set -euo pipefail

CDPATH='' cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.."
# shellcheck source=tools/bootstrap.sh
. tools/bootstrap.sh
bootstrap
exec bun test "$@"
