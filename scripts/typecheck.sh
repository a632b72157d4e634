#!/usr/bin/env bash
# Strict mypy on the source. The three folders form one package only once installed, so link them.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
links=$root/build/mypy
mkdir -p "$links/heldout"
for folder in trainer data checkpointing; do ln -sfn "$root/$folder" "$links/heldout/$folder"; done
cd "$links"
MYPYPATH=$links "${VENV:-$root/.venv}/bin/mypy" --config-file "$root/pyproject.toml" -p heldout "$@"
