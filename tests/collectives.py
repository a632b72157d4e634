"""Recording the collectives that this thread starts, as torch's dispatcher sees them."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.distributed_c10d import _resolve_process_group
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Call(NamedTuple):
    name: str
    group: dist.ProcessGroup
    size: int  # bytes in its tensors
    peer: int | None  # of a send or a receive


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if DTensor in types or AsyncCollectiveTensor in types:
            return NotImplemented  # it comes back as operators on local tensors
        name, group = function.overloadpacket.__name__, None
        if function.namespace == "c10d":
            group = dist.ProcessGroup.unbox(next(a for a in args if type(a) is torch.ScriptObject))
        elif function.namespace == "_c10d_functional" and len(args) > 1:
            group = _resolve_process_group(args[-1]) if isinstance(args[-1], str) else args[-1]
        if group is not None:
            size = sum(t.nbytes for t in tree_leaves(args) if isinstance(t, torch.Tensor))
            peer = args[2] if name in ("send", "recv_") else None
            self.calls.append(Call(name, group, size, peer))
        return function(*args, **(kwargs or {}))
