"""A TP style for an embedding whose vocabulary is divided among the ranks."""

import copy
import math
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate
from torch.distributed.tensor.parallel import ParallelStyle

from ..torch_internals import RowwiseWithForward


def vocabulary_parallel_embedding(output_layout: Placement) -> ParallelStyle:
    """Returns a style like `RowwiseParallel` in which each rank looks only in its own table rows.

    DTensor's own lookup makes the whole table's gradient on every rank: 6 GB for Llama 70B.
    """
    return RowwiseWithForward(_look_up, input_layouts=Replicate(), output_layouts=output_layout)


def _look_up(embedding: Any, ids: DTensor) -> DTensor:
    table, mesh = embedding.weight, ids.device_mesh
    rows = table.to_local()
    first_token = math.ceil(len(table) / mesh.size()) * mesh.get_local_rank()
    index = ids.to_local() - first_token
    mine = (index >= 0) & (index < len(rows))
    # Its own `forward` runs on this rank's rows, as some families scale what they look up.
    local = copy.copy(embedding)
    padding = -1 if embedding.padding_idx is None else embedding.padding_idx - first_token
    vars(local).update(weight=rows, padding_idx=padding if 0 <= padding < len(rows) else None)
    vars(local).update({name: buffer.to_local() for name, buffer in embedding.named_buffers()})
    found = torch.where(mine[..., None], type(embedding).forward(local, index * mine), 0)
    return DTensor.from_local(found, mesh, [Partial()], run_check=False)
