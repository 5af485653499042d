#!/usr/bin/env bash
# Checks mtp-head.manifest.json and prints what it declares. See docs/ranked.md.
exec "$(dirname -- "${BASH_SOURCE[0]}")/run-command.sh" spec-declaration "$@"
