#!/usr/bin/env bash
# Trains under torchrun, with restarts. For several nodes, run the same command on each.
#
#   scripts/launch.sh RECIPE [key=value ...]
#
#   NPROC_PER_NODE  ranks on each node; by default one for each GPU
#   NNODES          nodes (1)
#   MASTER_ADDR     with several nodes, the address of one of them
#   MASTER_PORT     a free port there (29500)
#   JOB_ID          the same on all of a job's nodes (heldout)
#   MAX_RESTARTS    restarts after a rank dies or runs out of memory (5)
#   GRACE_SECONDS   time to save after a signal (300); torch 2.11 always gives 30
#
# torchrun reads its other options from the environment, such as PET_LOCAL_ADDR.
set -euo pipefail

if (($# == 0)); then
    echo "usage: $0 RECIPE [key=value ...]" >&2
    exit 2
fi

nodes=${NNODES:-1}
if [[ $nodes == 1 ]]; then
    endpoint=127.0.0.1:0
    export PET_LOCAL_ADDR=127.0.0.1
    export GLOO_SOCKET_IFNAME=${GLOO_SOCKET_IFNAME:-lo} NCCL_SOCKET_IFNAME=${NCCL_SOCKET_IFNAME:-lo}
else
    endpoint=${MASTER_ADDR:?with several nodes, set it to the address of one}:${MASTER_PORT:-29500}
fi

# The variable, because older versions of torchrun refuse the option.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${GRACE_SECONDS:-300}

# torchrun would restart the job for a mistake in the recipe, and so report it many times.
python3 - "$@" << 'PYTHON'
import sys
from heldout.trainer import Recipe, RunError
from heldout.trainer.tracking.output import guard_output
guard_output()
try:
    Recipe.load(sys.argv[1], sys.argv[2:]).check_for_training()
except RunError as error:
    sys.exit(f"error: {error}")
PYTHON

# torchrun would stop the job for SIGHUP even under nohup, which has this script ignore it.
signals=SIGTERM,SIGINT,SIGQUIT,SIGUSR1
[[ $(trap -p HUP) ]] || signals+=,SIGHUP

# exec, so that a scheduler's signal reaches torchrun.
exec torchrun \
    --nnodes "$nodes" --nproc-per-node "${NPROC_PER_NODE:-auto}" \
    --rdzv-backend c10d --rdzv-endpoint "$endpoint" --rdzv-id "${JOB_ID:-heldout}" \
    --max-restarts "${MAX_RESTARTS:-5}" \
    --signals-to-handle "$signals" \
    -m heldout.trainer train "$@"
