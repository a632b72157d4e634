#!/usr/bin/env bash
# Installs what the checks need and runs them. --quick runs only the tests that are not slow, and
# --all adds the exhaustive ones. Other arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
bin=${VENV:-.venv}/bin
# Under PYTHONDONTWRITEBYTECODE, each process that a test starts would compile the source again.
"$bin/python" -m compileall -q -x /fixtures/ trainer data checkpointing scripts tests

if [[ ${1:-} == --quick ]]; then
  exec "$bin/pytest" -q -n 2 --dist worksteal -m "not slow" "${@:2}"
fi
if ! command -v chromium > /dev/null; then  # for the report's tests
  if [[ $EUID == 0 ]] && command -v apt-get > /dev/null; then
    apt-get update -qq && apt-get install -y -qq chromium > /dev/null
  else
    echo "There is no chromium on PATH, so the report's browser tests will be skipped." >&2
  fi
fi
"$bin/ruff" check .
"$bin/ruff" format --check .
scripts/typecheck.sh
"$bin/pytest" -q -n 2 --dist worksteal "$@"
