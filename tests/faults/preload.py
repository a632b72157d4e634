"""What the fault script's fork server does once, so that no attempt pays for it."""

# ruff: noqa: F401
import gc

from transformers import MixtralForCausalLM

import heldout.trainer.tasks.assembly
import heldout.trainer.tasks.definitions
import heldout.trainer.tasks.own_files
import tests.faults.attempts
import tests.preload

gc.freeze()
