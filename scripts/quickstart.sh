#!/usr/bin/env bash
# Installs heldout and runs its demo. Arguments go to `heldout demo`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh
exec "${VENV:-.venv}/bin/heldout" demo "$@"
