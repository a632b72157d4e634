"""A TP style for an embedding whose vocabulary is divided among the ranks."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.distributed.tensor.parallel import ParallelStyle

from ..torch_internals import RowwiseWithForward


def vocabulary_parallel_embedding(output_layout: Placement) -> ParallelStyle:
    """Returns a style like `RowwiseParallel` in which each rank looks only in its own table rows.

    DTensor's own lookup makes the whole table's gradient on every rank: 6 GB for Llama 70B.
    """
    return RowwiseWithForward(_look_up, input_layouts=Replicate(), output_layouts=output_layout)


def _look_up(embedding: nn.Module, ids: DTensor) -> DTensor:
    table, mesh = embedding.weight, ids.device_mesh
    assert isinstance(table, DTensor)
    rows = table.to_local()
    first_token = math.ceil(len(table) / mesh.size()) * mesh.get_local_rank()
    index = ids.to_local() - first_token
    mine = (index >= 0) & (index < len(rows))
    found = torch.where(mine[..., None], F.embedding(index * mine, rows), 0)
    return DTensor.from_local(found, mesh, [Partial()], run_check=False)
