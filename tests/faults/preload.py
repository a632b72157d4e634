"""What the fault script's fork server does once, so that no attempt pays for it."""

# ruff: noqa: F401
import gc
import tempfile
from functools import partialmethod

import jinja2
import pyarrow.dataset
from transformers import MixtralForCausalLM

import heldout.trainer.tasks.assembly
import heldout.trainer.tasks.definitions
import heldout.trainer.tasks.own_files
import tests.faults.attempts
import tests.preload

# Compiling the report's templates would take a third of the time of a whole tiny run.
_compiled = tempfile.TemporaryDirectory()
jinja2.Environment.__init__ = partialmethod(
    jinja2.Environment.__init__, bytecode_cache=jinja2.FileSystemBytecodeCache(_compiled.name)
)
gc.freeze()
