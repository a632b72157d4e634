#!/usr/bin/env bash
# The GPU tests, then the benchmark, in the Python that is on PATH. Needs no network, once
# heldout[transformers], accelerate, pytest, pytest-timeout and hypothesis are installed.
set -euo pipefail
cd "$(dirname "$0")/.."
export HF_HUB_OFFLINE=1
python -c 'import torch; print("torch", torch.__version__, "on", torch.cuda.get_device_name())'
python -m pytest -q --gpu tests/test_gpu.py tests/trainer/model/test_attention.py
python scripts/benchmark.py --parts bf16 validation --repeats 1 "$@"
