#!/usr/bin/env bash
# Checks this checkout on the GPUs here, with the Python on PATH, in under 10 minutes and with no
# network: the GPU tests, then the benchmark. Arguments go to the benchmark.
#
# The tests compare runs with the same ones on the CPU: the main job with a kill and a resume, LoRA
# and its export, Muon, z_loss, generation, transformers' families and experts. One more backs off
# from a real out-of-memory error.
#
# heldout itself need not be installed. Its dependencies must be, with transformers, accelerate,
# pytest, pytest-timeout, pytest-xdist and hypothesis.
set -euo pipefail
cd "$(dirname "$0")/.."
python - << 'PYTHON'
import sys, torch
if not torch.cuda.is_available():
    sys.exit(f"Nothing was checked: torch {torch.__version__} in {sys.executable} sees no GPU. "
             "This needs a CUDA build of torch, and an NVIDIA card and driver.")
print("torch", torch.__version__, "on", torch.cuda.device_count(), "×", torch.cuda.get_device_name())
PYTHON

links=$PWD/build/gpu
mkdir -p "$links/heldout"
for folder in trainer data checkpointing; do ln -sfn "$PWD/$folder" "$links/heldout/$folder"; done
export PYTHONPATH=$links${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1
export NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-lo}

# Each part is ended by its deadline, in seconds from the start, and the next one still runs.
failed=0
part() {
  local name=$1 left=$(($2 - SECONDS)) started=$SECONDS status=0
  timeout --kill-after 5 "$((left > 0 ? left : 1))" "${@:3}" || status=$?
  case $status in
    0) echo "$name: passed in $((SECONDS - started)) s" ;;
    124) echo "$name: OUT OF TIME after $((SECONDS - started)) s" && failed=1 ;;
    *) echo "$name: FAILED with status $status" && failed=1 ;;
  esac
}
# Six tests compile on one GPU, and eight more on two. Allowing each a minute of a core, they need
# several workers to end in time. The other tests take seconds.
cores=$(python -c 'import os; print(len(os.sched_getaffinity(0)))')
workers=$((cores < 6 ? 3 : cores > 16 ? 8 : cores / 2))
part "The tests" 270 python -m pytest -q --gpu -n "$workers" --dist worksteal --durations 5 \
  tests/test_gpu.py tests/trainer/model/test_attention.py tests/trainer/inference/test_inference.py
if python -c 'import torch; card = torch.cuda.get_device_properties(0); exit(card.major < 8 or card.total_memory < 70e9)'; then
  part "The benchmark" 585 python scripts/benchmark.py --parts bf16 validation --repeats 1 --goals-only "$@"
else
  echo "The benchmark: left out, as it needs bf16 and 80 GB"
fi
exit $failed
