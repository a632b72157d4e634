#!/usr/bin/env bash
# Runs the tests in .venv-lowest (or $VENV), which has the lowest version of each dependency that
# pyproject.toml allows. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
venv=${VENV:-.venv-lowest}
pins=$venv/lowest.txt stamp=$venv/installed-lowest
install=("$venv/bin/pip" install --quiet)
wanted=$(pwd -P && cat pyproject.toml scripts/lowest.py | cksum)  # the install points at one checkout

if [[ ! -f $stamp || $(<"$stamp") != "$wanted" ]]; then
  [[ -x $venv/bin/pip ]] || "${PYTHON:-python3}" -m venv "$venv"
  echo "Installing into $venv"
  rm -f "$stamp"
  "$venv/bin/python" scripts/lowest.py > "$pins"
  "${install[@]}" --requirement "$pins"
  # An isolated build would use the newest setuptools.
  "${install[@]}" --constraint "$pins" --no-build-isolation --editable ".[dev]"
  # The tests read only trl's templates. The version that has them needs a newer pyarrow.
  "${install[@]}" --no-deps --constraint constraints.txt --upgrade trl
  echo "$wanted" > "$stamp"
fi
"$venv/bin/python" scripts/lowest.py --verify
"$venv/bin/pytest" -q "$@"
