#!/usr/bin/env bash
# Clones and builds the reference tree. See docs/ranked.md.
exec "$(dirname -- "${BASH_SOURCE[0]}")/run-command.sh" stage-baseline-workspace "$@"
