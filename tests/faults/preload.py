"""What the fault script's fork server does once, so that no attempt pays for it."""

# ruff: noqa: F401
import gc

from transformers import MixtralForCausalLM

import tests.faults.attempts
import tests.preload

gc.freeze()
