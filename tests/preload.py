"""Imported once by the fork server, so that no rank pays for it. Nothing here starts a thread."""

# ruff: noqa: E402, F401
import gc

gc.disable()  # these imports make millions of objects, and little garbage

import functorch.compile
import networkx  # for compiling
import pandas  # pyarrow imports it on first use, if it is installed
import pyarrow.acero
import pyarrow.dataset
import pytest
import torch._dynamo
import torch._inductor.inductor_prims
import torch.distributed.tensor.debug
import torch.testing._internal.distributed.fake_pg
from transformers import LlamaForCausalLM

import heldout.trainer.api
import heldout.trainer.tasks.assembly
import heldout.trainer.tasks.definitions
import heldout.trainer.tasks.own_files
from heldout.trainer.report.rendering import templates
from tests import shortcuts

shortcuts.take()
for name in templates().list_templates(["html", "css", "js"]):
    templates().get_template(name)
gc.freeze()  # a collection would otherwise copy every page of the forked heap
gc.enable()
