"""Imported once by the fork server, so that no rank pays for it. Nothing here starts a thread."""

# ruff: noqa: F401
import gc

import pandas  # pyarrow imports it on first use, if it is installed
import plotly.graph_objects
import pytest
import torch._dynamo
import torch._inductor.inductor_prims
import torch.distributed.tensor.debug
import torch.testing._internal.distributed.fake_pg
from transformers import LlamaForCausalLM

import heldout.trainer.api

gc.freeze()  # a collection would otherwise copy every page of the forked heap
