#!/usr/bin/env bash
# Installs heldout as a user would, with no extras, from a built wheel or from git (HEAD), and uses
# it from a folder that has its own data.py and trainer.py.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
"${PYTHON:-python3}" -m venv venv
case ${1:-wheel} in
  wheel)
    git clone --quiet "$root" source
    venv/bin/pip wheel --quiet --no-deps --wheel-dir dist ./source
    package=$(echo dist/*.whl)
    ;;
  git) package=git+file://$root ;;
  *) echo "usage: $0 [wheel|git]" >&2 && exit 2 ;;
esac
venv/bin/pip install --quiet --constraint "$root/constraints.txt" "$package"

mkdir work && cd work
echo 'raise SystemExit("heldout imported a module of the user")' | tee data.py > trainer.py
export PATH=$scratch/venv/bin:$PATH HELDOUT_CACHE=$scratch/cache CUDA_VISIBLE_DEVICES=""
export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo}
short=(training.train_iters=6 training.exit_interval=2 training.log_interval=1)
port=$(python -c 'import socket; s = socket.create_server(("127.0.0.1", 0)); print(s.getsockname()[1])')
heldout demo "${short[@]}"
timeout 300 torchrun --master-addr 127.0.0.1 --master-port "$port" --nproc-per-node 2 \
  -m heldout.trainer train runs/demo/demo.yaml "${short[@]}"
heldout train runs/demo/demo.yaml "${short[@]}"
rm runs/demo/report.html
heldout report runs/demo
[[ -s runs/demo/report.html && $(grep -c '"kind": "train"' runs/demo/metrics.jsonl) == 6 ]]
echo "The ${1:-wheel} install works."
