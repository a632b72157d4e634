#!/usr/bin/env bash
# Makes .venv (or $VENV) with the tested versions, and heldout in it. The argument names extras.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv}
stamp=$venv/installed-${1:-core}
wanted=$(cat pyproject.toml constraints.txt | cksum)
[[ -f $stamp && $(<"$stamp") == "$wanted" ]] && exit
[[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
echo "Installing into $venv"
"$venv/bin/pip" install --quiet --constraint constraints.txt --editable ".${1:+[$1]}"
echo "$wanted" > "$stamp"
